"""The key and value cache, under Transformer Engine's module name."""

from transformer_fp8 import InferenceParams
from transformer_fp8._attention.cache import CacheManager as NonPagedKVCacheManager
from transformer_fp8._integrations.transformer_engine.unoffered import unoffered

__all__ = ["InferenceParams", "NonPagedKVCacheManager", "PagedKVCacheManager"]

PagedKVCacheManager = unoffered("PagedKVCacheManager", __name__, "The cache is contiguous")
