"""What a tier would do for a workload, worked out without running one."""

SHARD_POLICIES = ("placement", "lru")
POLICIES = (*SHARD_POLICIES, "arc", "lazy-lru", "optimum")
ROUTERS = ("kv", "round-robin")
