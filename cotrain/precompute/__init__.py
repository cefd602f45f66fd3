"""Run frozen encoders once, and store what they make. `cotrain precompute` calls these."""

from cotrain.precompute.actions import precompute_actions
from cotrain.precompute.latents import precompute_latents
from cotrain.precompute.run import Summary
from cotrain.precompute.text import precompute_text

__all__ = ["Summary", "precompute_actions", "precompute_latents", "precompute_text"]
