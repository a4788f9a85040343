"""An engine's side of the cache. It imports no engine, and `kvtier.vllm` translates for it."""
