"""Paged storage of each user's events."""
