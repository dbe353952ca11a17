"""Readers of event, item and user files."""
