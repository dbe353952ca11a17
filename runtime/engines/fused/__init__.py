"""The fused engine: executes a plan on integer kernels that are compiled for the host CPU."""
