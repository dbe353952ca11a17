"""The plan: a model lowered to a graph of general operators, for the fused and batched engines."""
