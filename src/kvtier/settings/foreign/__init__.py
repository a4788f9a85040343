"""The set-ups of LMCache, vLLM's offloading and Dynamo KVBM, as kvtier's settings."""
