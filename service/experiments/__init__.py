"""A/B tests, shadow traffic and the ranking log."""
