"""Batches for video-diffusion robot models, from a mixture of robot and human video datasets."""

__version__ = "0.1.0"
