# On a cluster, with no image to build:
#   kubectl create configmap accelerate --from-file=examples/accelerate/train.py
#   kubectl apply -f examples/accelerate/job.yaml
# On one machine:
#   shardkeep run -f examples/accelerate/job.yaml -- python examples/accelerate/train.py
apiVersion: shardkeep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: accelerate
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: trainer
          # An image of your own that has Accelerate starts faster. It needs no shardkeep.
          image: huggingface/transformers-pytorch-gpu
          command: [sh, -c, "pip install 'accelerate>=1.16' && exec python3 /code/train.py"]
          volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: accelerate}}]
