"""Load tests and the benchmark."""
