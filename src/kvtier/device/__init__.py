"""Moves blocks between an engine's KV tensors and the pool. Nothing here imports vLLM."""
