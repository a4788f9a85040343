"""An engine's side of the cache: moves blocks between its KV and the pool. It imports no engine."""
