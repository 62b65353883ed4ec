"""DeepSeek V4.1's fused ops."""

from jaxq.ops.deepseek.api import MarkovCache, act_qdq, markov_cache, markov_logits, moe_combine, swiglu_qdq

__all__ = ["MarkovCache", "act_qdq", "markov_cache", "markov_logits", "moe_combine", "swiglu_qdq"]
