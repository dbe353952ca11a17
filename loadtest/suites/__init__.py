"""The benchmarks behind `ccformer bench`."""
