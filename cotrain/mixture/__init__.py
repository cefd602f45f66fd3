"""Datasets bound to their embodiments: which episodes, in what shares, with which statistics."""
