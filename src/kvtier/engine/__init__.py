"""An engine's side of the cache. It imports no engine: `vllm/` and `sglang/` translate for it."""
