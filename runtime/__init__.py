"""A model version on disk, and how to run it without torch."""
