"""Write a video file, for previews and for generated datasets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np


@dataclass(frozen=True)
class Encoding:
    codec: str = "libx264"
    keyframe_interval: int = 250
    quality: int = 18  # CRF: lower is better
    options: Mapping[str, str] | None = None  # for the encoder


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float, encoding: Encoding) -> None:
    """`frames` are uint8 [H, W, 3]."""
    options = {"g": str(encoding.keyframe_interval), "crf": str(encoding.quality), "threads": "1"}
    if encoding.codec == "libsvtav1":
        options |= {"preset": "12", "svtav1-params": "lp=1"}  # its many threads starve a small machine
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream(encoding.codec, rate, options | dict(encoding.options or {}))
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = "yuv420p"
        for number, picture in enumerate(frames):
            if number == 0:
                stream.height, stream.width = picture.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")))
        container.mux(stream.encode(None))
