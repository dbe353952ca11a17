"""From a training run to a live version."""
