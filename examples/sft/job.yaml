# On a cluster, with no image to build:
#   kubectl create configmap sft --from-file=examples/sft/train.py
#   kubectl apply -f examples/sft/job.yaml
# On one machine:
#   shardkeep run -f examples/sft/job.yaml -- python examples/sft/train.py
apiVersion: shardkeep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: sft
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: trainer
          # An image of your own that has TRL and PEFT starts faster. It needs no shardkeep.
          image: huggingface/transformers-pytorch-gpu
          command: [sh, -c, "pip install 'trl>=1.21' 'transformers>=5.27' peft && exec python3 /code/train.py"]
          volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: sft}}]
