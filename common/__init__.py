"""Errors, time, files and system helpers that every layer uses."""
