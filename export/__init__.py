"""From a trained model to a version: graphs, INT8 tables and the parity check."""
