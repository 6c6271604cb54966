"""`kvstore events`: tells every replica which KV events to publish for the tier's blocks.

A router credits only the replica on whose stream an event came, and needs the block's tokens. A
connector has seen only its own prompts, and the shards have seen none. So connectors pool their
prompts here, and each publishes what the tier holds of all of them, on vLLM's own socket.
"""

from kvstore.base.extras import require_extra

require_extra("router", "msgspec")
