"""Locust's users, for OpenAI-compatible servers and for the tier itself."""

from kvstore.base.extras import require_extra

require_extra("loadtest", "locust")
