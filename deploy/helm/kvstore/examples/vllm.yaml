# vLLM replicas behind kvstore's router, with the tier's address, token and TLS filled in.
vllm:
  enabled: true
  model: Qwen/Qwen3-32B
  replicas: 4
  args: [--tensor-parallel-size=2]
  resources:
    limits:
      nvidia.com/gpu: 2
router:
  enabled: true
