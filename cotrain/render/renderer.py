"""Read a shot's frames, and paint them."""

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.clip import Clip
from cotrain.render.canvas import paint_canvas
from cotrain.render.stretches import KeptStretches
from cotrain.samples.shot import Shot, Shown


def render(shot: Shot, memory: np.ndarray, row: int = 0, kept: KeptStretches | None = None) -> Shown:
    """Fill one sample's canvases in a batch's memory. A required view that cannot be read is a `DataFault`."""
    clips, real, adjustments = read_shot(shot, kept)
    return Shown(real, paint_shot(shot, clips, memory, row), tuple(adjustments))


def paint_shot(shot: Shot, clips: list[Clip | None], memory: np.ndarray, row: int) -> tuple[bool, ...]:
    """Returns whether each view is shown."""
    images, context = shot.canvases(memory, row)
    if len(context):
        window, rest = np.split(np.arange(len(images) + len(context)), [len(images)])
        paint_canvas(shot.scene, [clip and clip.take(rest) for clip in clips], context)
        clips = [clip and clip.take(window) for clip in clips]
    return paint_canvas(shot.scene, clips, images)


def read_shot(shot: Shot, kept: KeptStretches | None) -> tuple[list[Clip | None], np.ndarray, list[tuple[str, str]]]:
    """Each view's clip, and what `Shown` says of the frames and the adjustments."""
    clips: list[Clip | None] = [None] * len(shot.tracks)
    rows = np.concatenate([shot.rows, shot.context_rows])
    real = np.ones(len(rows), bool)
    adjustments: list[tuple[str, str]] = []
    faults: list[DataFault] = []
    for index, (view, track) in enumerate(zip(shot.scene.views, shot.tracks, strict=False)):
        if track is None:
            continue
        try:
            frames = (kept and shot.stretch and kept.frames(shot.stretch, index, rows)) or track.read(rows)
        except DataFault as fault:
            if not view.optional:
                raise
            faults.append(fault)
            adjustments.append((f"black {view.name}", f"the optional view {view.name!r} is black. {fault}"))
            continue
        clips[index], real = frames.clip, real & frames.real
        # A view that the recipe turns is turned from the stored frames, or a fix by hand would be made twice.
        if frames.upright and shot.upright and not (view.quarter_turns or view.flip_axes):
            clips[index] = frames.clip.oriented(**vars(frames.upright))
        if frames.adjustment:
            adjustments.append((frames.adjustment, f"{track.footage.file}: {frames.adjustment}."))
    if faults and not any(clips):
        raise faults[0].within("no view can be read")
    return clips, real, adjustments
