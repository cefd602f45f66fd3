"""Serving a trained policy: the same transforms, forward and inverse, with no dataset and no Lightning."""
