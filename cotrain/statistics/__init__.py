"""Statistics of what the normaliser sees, from the tables alone."""
