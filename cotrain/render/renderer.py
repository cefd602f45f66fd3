"""Read a shot's frames, and paint them."""

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.clip import Clip
from cotrain.render.canvas import paint_canvas
from cotrain.render.stretches import KeptStretches
from cotrain.samples.shot import Shot, Shown


def render(shot: Shot, canvas: np.ndarray, kept: KeptStretches | None = None) -> Shown:
    """Fill a contiguous uint8 canvas [T, H, W, 3]. A required view that cannot be read is a `DataFault`."""
    clips, real, adjustments = read_shot(shot, kept)
    return Shown(real, paint_canvas(shot.scene, clips, canvas), tuple(adjustments))


def read_shot(shot: Shot, kept: KeptStretches | None) -> tuple[list[Clip | None], np.ndarray, list[tuple[str, str]]]:
    """Each view's clip, and what `Shown` says of the frames and the adjustments."""
    clips: list[Clip | None] = [None] * len(shot.tracks)
    real = np.ones(len(shot.rows), bool)
    adjustments: list[tuple[str, str]] = []
    faults: list[DataFault] = []
    for index, (view, track) in enumerate(zip(shot.scene.views, shot.tracks, strict=False)):
        if track is None:
            continue
        try:
            frames = (kept and shot.stretch and kept.frames(shot.stretch, index, shot.rows)) or track.read(shot.rows)
        except DataFault as fault:
            if not view.optional:
                raise
            faults.append(fault)
            adjustments.append((f"black {view.name}", f"the optional view {view.name!r} is black. {fault}"))
            continue
        clips[index], real = frames.clip, real & frames.real
        if frames.adjustment:
            adjustments.append((frames.adjustment, f"{track.footage.file}: {frames.adjustment}."))
    if faults and not any(clips):
        raise faults[0].within("no view can be read")
    return clips, real, adjustments
