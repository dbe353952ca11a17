"""Model comparisons, ablations and scaling studies."""
