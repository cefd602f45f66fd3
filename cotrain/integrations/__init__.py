"""Thin shells over the stream, one for each trainer. A trainer's workarounds live here and nowhere else."""
