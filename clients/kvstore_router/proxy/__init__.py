"""`kvstore route`: an OpenAI-compatible proxy that follows the scoring call."""

from kvstore.base.extras import require_extra

require_extra("router", "aiohttp")
