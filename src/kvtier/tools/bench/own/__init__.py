"""`kvtier bench WORKLOAD -- vllm serve ...`: the workloads on a user's own engine."""
