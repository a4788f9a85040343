"""Child processes and an engine without a model, which the benchmarks and the doctor share."""
