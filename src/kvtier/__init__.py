"""A tiered KV cache for vLLM. Every module but `kvtier.vllm` is internal."""

__version__ = "0.1.0"
