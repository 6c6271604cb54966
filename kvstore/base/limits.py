"""The stated limits, which client and shard both enforce."""

MAX_BLOCK_BYTES = 1 << 30
MAX_KEYS_PER_CALL = 262_144
MAX_CHANGES_PER_REPORT = 4096
MAX_CONNECTIONS = 4096
MAX_LEASE_S = 600.0
MAX_MODEL_NAME_BYTES = 512
MAX_MODELS = 256
MAX_PIN_S = 30 * 86_400
MAX_TTL_S = 365 * 86_400
MAX_REPLICAS = 4096
MAX_SHARDS = 256
MAX_TENANTS = 64
MAX_TOKEN_BYTES = 4096
MAX_VALID_TOKENS = 16  # that one tenant, or the admin, has at the same time
MIN_DRIVE_BYTES = 4 << 20

# Keeps the index under about 2 GiB, however small the blocks are.
MAX_BLOCKS = 1 << 24
# The most blocks that one shard tracks for all of a tenant's replicas together.
MAX_HELD_BLOCKS = 1 << 22
MAX_PROFILE_BYTES = 1 << 16

MAX_GREETING_BYTES = 1024
MAX_REQUEST_BYTES = 8 << 20
MAX_TRAFFIC_BYTES = 4 << 20
# A reply lists extents, and a fragmented arena has several for each key.
MAX_REPLY_BYTES = 128 << 20
