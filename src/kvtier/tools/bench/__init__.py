"""Benchmarks that drive real engines from outside, as a user would."""
