"""Translates vLLM's scheduler and its requests for `kvtier.engine.scheduler`."""
