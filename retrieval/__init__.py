"""Candidate generation and the final order of recommendations. Imports no torch."""
