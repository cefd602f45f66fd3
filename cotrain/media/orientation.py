"""How a camera's frames must be turned to be upright, as a player shows them."""

import math
from dataclasses import dataclass

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer


@dataclass(frozen=True)
class Orientation:
    """The arguments of `Clip.oriented`: flip, then turn clockwise. False if there is nothing to do."""

    quarter_turns: int = 0
    flip_axes: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.quarter_turns or self.flip_axes)


EXIF_ORIENTATIONS: dict[object, Orientation] = {
    2: Orientation(0, (1,)),
    3: Orientation(2),
    4: Orientation(2, (1,)),
    5: Orientation(3, (1,)),
    6: Orientation(1),
    7: Orientation(1, (1,)),
    8: Orientation(3),
}


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """From the display matrix, to the nearest quarter turn."""
    try:
        # Not `frame.side_data`, whose reference cycle would keep the frame until the next garbage collection.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV 15 lists no side data if one is of a kind that it has no name for
        return Orientation(round(-frame.rotation / 90) % 4)
    if matrix is None:
        return Orientation()
    # The matrix takes a step to the right to (a, b) and a step down to (c, d).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    is_mirrored = a * d < b * c
    angle = math.atan2(-b, -a) if is_mirrored else math.atan2(b, a)
    return Orientation(round(angle / (math.pi / 2)) % 4, (1,) if is_mirrored else ())
