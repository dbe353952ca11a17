"""Batches, the training loop, checkpoints, metrics and studies."""
