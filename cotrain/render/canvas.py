"""Tile a sample's views into one canvas."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cotrain.media.clip import Clip
from cotrain.render.geometry import fit
from cotrain.render.painting import paint_clip
from cotrain.samples.scene import Box, Scene


def paint_canvas(scene: Scene, clips: Sequence[Clip | None], canvas: np.ndarray) -> tuple[bool, ...]:
    """Fill every pixel of a contiguous uint8 canvas [T, H, W, 3]. Returns whether each view is shown, and not black."""
    shown = scene.shows([clip is not None for clip in clips])
    painted = []
    for view, clip, is_shown in zip(scene.views, clips, shown, strict=False):
        if clip is None or not is_shown:
            continue
        clip = clip.oriented(quarter_turns=view.quarter_turns, flip_axes=view.flip_axes)
        placement = fit(
            clip.height,
            clip.width,
            view.slot,
            repeat=view.repeat,
            mode=view.resize,
            crop=scene.crop,
            augmentation=scene.augmentation,
        )
        paint_clip(clip, placement, scene.augmentation, canvas)
        painted.append(placement.target)
    _blacken_around(painted, canvas)
    return shown


def _blacken_around(painted: list[Box], canvas: np.ndarray) -> None:
    """Touch only what was not painted: clearing the whole canvas would cost a tenth of the sample."""
    rows = sorted({0, canvas.shape[1], *(edge for box in painted for edge in (box.rows.start, box.rows.stop))})
    columns = sorted({0, canvas.shape[2], *(edge for box in painted for edge in (box.columns.start, box.columns.stop))})
    for top, bottom in pairwise(rows):
        for left, right in pairwise(columns):
            if not any(box.top <= top < box.rows.stop and box.left <= left < box.columns.stop for box in painted):
                canvas[:, top:bottom, left:right] = 0
