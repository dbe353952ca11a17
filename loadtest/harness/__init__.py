"""Servers, workloads and load generation for the benchmarks."""
