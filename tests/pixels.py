"""Decoded frames as pictures that a test can look at."""

import numpy as np

from cotrain.render.canvas import Placement, paint_clip
from cotrain.samples.canvas_spec import Augmentation, Box


def to_rgb(clip):
    """The clip's frames at their own size: uint8 [T, H, W, 3]."""
    whole = Box(0, 0, clip.height, clip.width)
    frames = np.empty((len(clip), clip.height, clip.width, 3), np.uint8)
    paint_clip(clip, Placement(whole, whole), Augmentation(), frames)
    return frames
