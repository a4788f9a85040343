"""SGLang under the benchmarks, and its hierarchical cache as the peer."""
