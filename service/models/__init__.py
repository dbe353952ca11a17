"""Loaded models and their feature caches."""
