"""In an engine's workers: moves blocks between the KV and the pool. Start with `shard.py`."""
