"""The batched engine: executes a plan in PyTorch, for many requests at once, on a GPU."""
