"""`kvstore dynamo`: relays each worker's KV events, and adds the tier's blocks to them."""

from kvstore.base.extras import require_extra

require_extra("router", "zmq", "msgspec")
