"""Each kind of finding: what it means, and what to do about it."""

_NO_HELP = "A cache will not help here"
_SHARE = (
    "Share the GPU: by MIG where the card has it and each tenant needs its own memory and "
    "latency, by MPS for processes that trust each other and run at once, or by time slices for "
    "rare work, which get no isolation of memory. Under MPS or time slices, lower each vLLM's "
    "--gpu-memory-utilization so that all fit."
)

_SGLANG_FLAGS = {
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--max-num-seqs": "--max-running-requests",
    "--kv-cache-dtype fp8": "--kv-cache-dtype fp8_e4m3",
}

KINDS = {
    "idle_replicas": (
        "Replicas have no request for most of the time",
        f"{_NO_HELP}. Run fewer replicas, or none between bursts. {_SHARE}",
    ),
    "idle_gpus": (
        "GPUs are allocated and hardly run",
        f"{_NO_HELP}. Release them, or give their owners fewer. {_SHARE}",
    ),
    "idle_mig": (
        "MIG instances are allocated and hardly run",
        f"{_NO_HELP}. Release them, move their owners to a smaller profile, or let several "
        "share one instance by time slices.",
    ),
    "kv_pressure": (
        "Running requests do not fit in the KV cache",
        "Make room with --gpu-memory-utilization, --kv-cache-dtype fp8, quantised weights, more "
        "tensor parallelism or more replicas. Lower --max-num-seqs to trade preemptions for a "
        "queue. A tier lets a preempted request reload, but adds no room for running ones.",
    ),
    "uneven_load": (
        "Requests queue at one replica while another of the same model has little to do",
        "Route by load as well as by prefix, as `kvstore route` does, and look for sticky sessions "
        "or long-lived connections in the balancer. With a tier, a request that moves reloads "
        "its prefix.",
    ),
    "stranded_gpus": (
        "Requests queue while GPUs are allocated to nobody",
        f"{_NO_HELP}. Start replicas on them. If the scheduler cannot, look at taints and quotas, "
        "and pack small jobs together so that a replica's GPUs are free on one node.",
    ),
    "pcie_between_gpus": (
        "The GPUs of one workload move data both ways over PCIe, and none over NVLink",
        f"{_NO_HELP}. Place tensor-parallel ranks on GPUs that NVLink joins (see `nvidia-smi topo "
        "-m`). Where there are none, prefer pipeline parallelism or smaller replicas.",
    ),
    "tier_unreachable": (
        "Requests are recomputed because the tier does not answer",
        "Run `kvstore doctor` where the replica runs. The engine's log names the cause.",
    ),
    "slow_tier": (
        "The tier is too slow for these replicas, so they wait for it or recompute",
        "Give it a faster link, a shard on each replica's host, or more memory if reads come from "
        "disk. `kvstore plan` gives the bandwidth at which reload wins. If the link cannot have "
        f"that, {_NO_HELP.lower()}.",
    ),
    "tier_too_small": (
        "The tier drops blocks before they can be used again",
        "Add memory, a disk or shards. `kvstore forecast` shows what each size would hit.",
    ),
    "blocks_removed": (
        "Prompts come back after their blocks have expired or been purged",
        "If nothing demands that they go so soon, raise the shards' or the tenant's time to live, "
        "or purge less. More memory will not help.",
    ),
    "no_checkpoint": (
        "A hybrid model's blocks are stored, but no checkpoint is where prompts leave them",
        "A shared prefix hits from its third request on. If prompts leave it at ever different "
        "places, set vLLM's --prefix-cache-retention-interval, which costs room in the tier.",
    ),
    "without_tier": (
        "Requests go without the tier",
        "Look for kvstore's warning in vLLM's log: a pause, a sleep or new weights stop sharing "
        "until a restart. Prompts given as embeddings and adapters changed in place never share.",
    ),
    "own_cache_off": (
        "Prompts are computed in full, with vLLM's prefix cache off and no tier",
        "Start vLLM with --enable-prefix-caching. Until then, nothing shows whether they repeat.",
    ),
    "no_tier": (
        "Most prompt tokens are computed, and replicas share no cache",
        "If prompts repeat across replicas or after an eviction, a tier and `kvstore route` save "
        "that work. These metrics cannot show whether they do: run `kvstore simulate` on a trace. "
        f"If they do not, {_NO_HELP.lower()}.",
    ),
    "low_reuse": (
        "Nearly all prompt tokens are computed, although there is a tier",
        "Either the prompts do not repeat, or the tier drops them too soon. With kvstore, add "
        "the shards' metrics to tell which.",
    ),
    "no_sharing": (
        "The prompts share no prefix: the tier answers, keeps its blocks, and is asked for others",
        f"{_NO_HELP}, unless it is still filling. If prompts should repeat, look for a time or an "
        "id near their start, a cache_salt for each request, prefixes under 128 tokens, a "
        "kv_role that never saves, or replicas whose versions or settings differ.",
    ),
    "memory_bound": (
        "GPUs spend their time moving memory, as decode does, with their arithmetic mostly unused",
        f"{_NO_HELP}, and MIG would only divide the bandwidth. Batch more requests on fewer "
        "replicas, quantise weights and KV, or decode speculatively.",
    ),
}


def in_sglangs_terms(remedy: str) -> str:
    """Returns a sentence to append, which gives SGLang's names for the remedy's flags."""
    pairs = [f"{its} for {vllms}" for vllms, its in _SGLANG_FLAGS.items() if vllms in remedy]
    return f" SGLang has {', '.join(pairs)}." if pairs else ""
