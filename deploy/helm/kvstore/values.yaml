# Changing this restarts no pod. With autoscaling it is the minimum.
shards: 3
# Each shard's arena. The container's limit follows from it.
memory: 8Gi
# What the limit allows beside the arena and the indexes of memory and disk.
extraMemory: 1Gi
# Shards that keep each block in memory. With disks, 1 is enough to survive the loss of a shard.
copies: 1

disk:
  enabled: true
  # Of each shard's volume, which the shard fills to 90%.
  size: 100Gi
  # A spare copy of each block goes to another shard's volume, which halves what the volumes hold.
  spare: true
  # Name a class of local NVMe volumes. Empty is the cluster's default.
  storageClass: ""

# The longest that a stop may take. A removed shard hands off for 60% of it, at this rate a second.
graceSeconds: 600
handoffRate: 512Mi

# Built from deploy/Dockerfile. The tag defaults to the chart's appVersion.
image:
  repository: kvstore
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

auth:
  # With the keys token and admin-token, and for the chart's own Redis a redis-password of letters
  # and digits. Empty generates them, once.
  existingSecret: ""
  # That secret also has tenants.toml, and its token is that of one of those tenants.
  tenants: false

tls:
  enabled: false
  # Clients must show a certificate too.
  mutual: false
  # With ca.crt, tls.crt and tls.key, for server and client use. Empty generates them, once.
  existingSecret: ""
  # What that certificate is for. Empty is SERVICE.NAMESPACE.svc.
  name: ""

redis:
  # An external Redis: its URL, or a secret with the key url. With neither, the chart runs one.
  url: ""
  existingSecret: ""
  # Sets this cluster apart from others that use the same external Redis.
  prefix: ""
  image: redis:7.2

# RDMA, and the host's network for shared memory: see examples/.
ucx: false
hostNetwork: false

networkPolicy:
  enabled: true
  # NetworkPolicy peers. The release's own pods are always let in.
  clients:
    - podSelector: {}
  scrapers:
    - namespaceSelector: {}

autoscaling:
  enabled: false
  maxShards: 16
  # A shard's bookkeeping has one core, however many the node has.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 700m}

monitoring:
  # These two need the Prometheus operator, which may select them by `labels`.
  serviceMonitor: false
  alerts: false
  labels: {}
  # A ConfigMap for Grafana's sidecar. One release is enough for all.
  dashboard: false

# For the shards. `env` takes any KVSTORE_* variable, such as KVSTORE_BACKING.
env: {}
envFrom: []
resources:
  requests:
    cpu: 1
# Over the defaults: user 10001, a read-only root and no capabilities.
securityContext: {}
nodeSelector: {}
tolerations: []
podAnnotations: {}
serviceAccountAnnotations: {}

# Replicas that are wired to the tier: see examples/vllm.yaml.
vllm:
  enabled: false
  # Built from deploy/Dockerfile with --target vllm.
  image: kvstore-vllm:0.1.0
  model: ""
  replicas: 2
  args: []
  env: {}
  envFrom: []
  resources: {}
  securityContext: {}
  nodeSelector: {}
  tolerations: []
