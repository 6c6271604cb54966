"""Lets `generate` of a transformers model load the longest stored prefix and save the rest."""

# ruff: noqa: E402

from kvstore.base.extras import require_extra

require_extra("hf", "torch", "transformers")

from kvstore_hf.identity import UnsupportedModelError
from kvstore_hf.prefix_cache import PrefixCache, Reuse

__all__ = ["PrefixCache", "Reuse", "UnsupportedModelError"]
