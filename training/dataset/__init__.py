"""From a prepared log to training batches."""
