"""Experiment reports."""
