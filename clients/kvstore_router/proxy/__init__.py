"""`kvstore route`: a proxy for vLLM's API that follows the scoring call."""

from kvstore.base.extras import require_extra

require_extra("router", "aiohttp", "msgspec")
