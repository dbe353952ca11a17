"""One process that owns the GPU, and batches the requests of all HTTP workers."""
