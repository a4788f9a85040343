"""Benchmarks that drive real engines from outside, as a user would."""

CHUNK_TOKENS = 256  # kvtier's default, which the peers get too
