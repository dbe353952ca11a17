"""Metrics and reports on held-out rows."""
