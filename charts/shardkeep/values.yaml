# The one image that holds the operator, the sidecar, the launcher and the Python package.
image:
  repository: shardkeep
  tag: dev
  pullPolicy: IfNotPresent

# Turn this off if you apply crds/ yourself.
installCRD: true

# The namespaces whose jobs are run, and in which alone the operator has rights. Empty means all.
watchNamespaces: []

# Gives each job a NetworkPolicy that lets in only its own pods, and the operator and metricsFrom to port 29401.
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {}}]

# PodMonitors for the operator and the sidecars. They need the Prometheus Operator's CRDs.
podMonitor:
  enabled: false
  labels: {}

# A ConfigMap with a dashboard, for Grafana's sidecar to pick up.
dashboard:
  enabled: false

# The rest is for the operator's pods. A job's pods take these from its template.
replicas: 2
imagePullSecrets: []
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}
nodeSelector: {}
tolerations: []
