# Required: the `cpu` or `gpu` target of docker/Dockerfile, pushed to your registry.
image: ""
imagePullSecrets: []

# Required: a Secret with CCFORMER_STORE (a Redis, Sentinel or Cluster URL) and CCFORMER_API_KEY.
# It may also hold CCFORMER_RANK_KEY and CCFORMER_WRITE_KEY.
secret: ""

# Required: a ReadWriteMany claim for the home directory. Training writes it, and replicas read it.
homeClaim: ""

# Options of `ccformer serve`, as variables.
env:
  CCFORMER_CACHE_MB: 2048

# A replica runs one worker process for each core that it requests, if the memory limit leaves
# 768 MiB for each beside the cache. It has no CPU limit, because throttling raises tail latency.
# For the GPU image, add the limit nvidia.com/gpu: 1.
resources:
  requests: {cpu: 2, memory: 4Gi}
  limits: {memory: 4Gi}
nodeSelector: {}
tolerations: []

# The Open Inference Protocol over gRPC, on port 8001.
grpc:
  enabled: false

# How long a terminating replica keeps serving, while load balancers remove it.
drainSeconds: 10

replicas: 2  # With autoscaling, the minimum.
autoscaling:
  enabled: true
  maxReplicas: 10
  cpuPercent: 60

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  labels: {}  # Those that your Prometheus selects monitors and rules by.
  alerts: ""  # --set-file monitoring.alerts=docker/prometheus/alerts.yml

retraining:
  enabled: false
  image: ""  # The `train` target of docker/Dockerfile.
  schedule: "0 3 * * *"
  model: ccformer
  options: []  # More options of `ccformer train`.
  keepVersions: 7
  deadlineSeconds: 43200
  resources:
    requests: {cpu: 4, memory: 16Gi}
    limits: {memory: 16Gi}
  nodeSelector: {}
  tolerations: []
