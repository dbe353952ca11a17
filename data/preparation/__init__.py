"""From input files to a prepared log."""
