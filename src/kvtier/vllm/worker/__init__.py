"""Translates vLLM's workers and their tensors for `kvtier.engine.worker`."""
