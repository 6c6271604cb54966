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
  # Of each volume, which the shard fills to 90%.
  size: 100Gi
  # Volumes for each shard.
  drives: 1
  # A spare copy of each block goes to another shard's volume, which halves what the volumes hold.
  spare: true
  # Name a class of local NVMe volumes. Empty is the cluster's default.
  storageClass: ""

# A backing store in a folder that all shards mount. For S3, set env.KVSTORE_BACKING instead.
sharedFolder:
  # A volume's source, such as {persistentVolumeClaim: {claimName: kv}} or {nfs: {...}}.
  volume: {}
  # The most to keep there. Empty keeps what was read in the last 7 days.
  size: ""

# The longest that a stop may take. A removed shard hands off for 60% of it, at this rate a second.
graceSeconds: 600
handoffRate: 512Mi

# Built from deploy/Dockerfile. The tag defaults to the chart's appVersion.
image:
  repository: kvstore
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Objects are named kvstore-RELEASE. These replace `kvstore` or the whole name. Choose them at the install.
nameOverride: ""
fullnameOverride: ""
# For every object and pod.
commonLabels: {}
commonAnnotations: {}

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

# Shards read their zone and region from their node, which takes a ClusterRole. Without this they
# need Kubernetes 1.35, which copies those labels to pods.
topologyFromNode: true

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
  # These two need the Prometheus operator, which may select them by `labels`. The first covers
  # the shards, the replicas, the router, the bridge and the forecast.
  serviceMonitor: false
  alerts: false
  labels: {}
  # A ConfigMap for Grafana's sidecar. One release is enough for all.
  dashboard: false

serviceAccountAnnotations: {}

# These pod values are for the shards. Each of redis, vllm, models.NAME, router, events, bridge,
# forecast and hooks takes the same ones for its own pods.

# Plain variables, such as any KVSTORE_* setting. They replace the chart's own.
env: {}
# Variables in Kubernetes' own form, for those with a valueFrom.
extraEnv: []
envFrom: []
resources:
  requests:
    cpu: 1
# Over the defaults: user 10001, a read-only root and no capabilities. vLLM has no defaults.
securityContext: {}
podSecurityContext: {}
nodeSelector: {}
# All pods but vLLM's have these too, unless they are given their own.
tolerations: []
affinity: {}
# Empty spreads the shards and the routers over zones and nodes where that is possible.
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []
initContainers: []
extraContainers: []

# Replicas that are wired to the tier: see examples/vllm.yaml.
vllm:
  enabled: false
  # Built from deploy/Dockerfile with --target vllm.
  image: kvstore-vllm:0.2.0
  model: ""
  # What requests call the model, if not that.
  servedName: ""
  replicas: 2
  # Leaves the number of replicas to an autoscaler of yours.
  scaledExternally: false
  # The router sends these replicas only prompts to prefill for the others of their model.
  prefill: false
  args: []
  # Further settings of the connector, for kv_connector_extra_config.
  connector: {}
  # A volume's source. It is mounted at /weights, and is HF_HOME too.
  weights: {}
  # How long a stopping replica may take to finish its requests.
  graceSeconds: 120
  serviceAccountName: ""
  env: {}
  envFrom: []
  resources: {}
  securityContext: {}
  nodeSelector: {}
  tolerations: []

# More groups of replicas, by a short name. Each needs a model, and takes any other value from `vllm`
# unless it has its own: see examples/models.yaml.
models: {}

# `kvstore route` in front of all those replicas.
router:
  enabled: false
  replicas: 2
  # Further flags, such as --discover for replicas of your own.
  args: []
  service:
    type: ClusterIP
    annotations: {}

# `kvstore events`, with which the replicas' KV events tell llm-d and Dynamo what the tier holds.
events:
  enabled: false
  # Where the chart's replicas publish: a port of their own, or the tcp://HOST:PORT of a router.
  endpoint: tcp://*:5557
  args: []

# `kvstore dynamo`, which adds the tier's blocks to the KV events of workers at fixed addresses.
bridge:
  enabled: false
  # Such as {name: a, events: "tcp://a:5557", replay: "tcp://a:5558"}. The Service NAME-bridge
  # publishes the first on port 6001 with its replay on 7001, the second on 6002 and 7002, and so on.
  workers: []
  # A volume's source for its state file. Without one, it forgets old prompts when its pod goes.
  state: {}

# `kvstore forecast`, which tells Prometheus the hit rate that other sizes would have.
forecast:
  enabled: false
  args: []

# Pod values for the pods that generate the secrets and run `helm test`.
hooks: {}
