"""Keys and values that are kept packed between decoding steps, and attention over them."""

from jaxq.ops.attention.cache.api import cached_attention
from jaxq.ops.attention.cache.storage import KVCache

__all__ = ["KVCache", "cached_attention"]
