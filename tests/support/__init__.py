"""What tests and benchmarks share: a user at a shell, a test cluster, and a tiny model."""
