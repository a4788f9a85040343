"""One module for each `kvtier bench` workload."""
