"""What users run beside a server: benchmarks, checks of a machine, and trace replay."""
