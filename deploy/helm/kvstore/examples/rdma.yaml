# Payload by RDMA, which TLS does not cover. Build both images with --build-arg EXTRAS=ucx.
ucx: true
image:
  tag: 0.2.0-ucx
env:
  UCX_NET_DEVICES: mlx5_0:1
resources: &device
  limits:
    # As your RDMA device plugin names it.
    rdma/hca_shared_devices_a: 1
# The arena is pinned, and Kubernetes makes an added capability effective only for root.
# Leave this out if the container runtime has no limit on locked memory.
securityContext:
  runAsNonRoot: false
  runAsUser: 0
  capabilities: &pinning
    add: [IPC_LOCK]

# With vllm.yaml.
vllm:
  image: kvstore-vllm:0.2.0-ucx
  env:
    UCX_NET_DEVICES: mlx5_0:1
  resources: *device
  securityContext:
    capabilities: *pinning
