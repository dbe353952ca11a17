"""Builds a version's retrieval artifacts from a log."""
