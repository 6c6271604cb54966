# Two models behind one router, with their weights on a volume that you have claimed.

# What the models have in common.
vllm:
  weights:
    persistentVolumeClaim: {claimName: weights}
  resources:
    limits:
      nvidia.com/gpu: 1
models:
  large:
    model: Qwen/Qwen3-32B
    replicas: 4
    args: [--tensor-parallel-size=2]
    resources:
      limits:
        nvidia.com/gpu: 2
  small:
    model: Qwen/Qwen3-8B
router:
  enabled: true
