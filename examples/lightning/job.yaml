# On a cluster, with no image to build:
#   kubectl create configmap lightning --from-file=examples/lightning/train.py
#   kubectl apply -f examples/lightning/job.yaml
# On one machine:
#   shardkeep run -f examples/lightning/job.yaml -- python examples/lightning/train.py
apiVersion: shardkeep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: lightning
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: trainer
          # An image of your own that has Lightning starts faster. It needs no shardkeep.
          image: huggingface/transformers-pytorch-gpu
          command: [sh, -c, "pip install 'lightning==2.6.*' && exec python3 /code/train.py"]
          volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: lightning}}]
