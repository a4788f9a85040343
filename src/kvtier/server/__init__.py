"""The process that owns the pool, the disks and the remote. It imports neither torch nor vLLM."""
