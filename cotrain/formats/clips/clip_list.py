"""What a video folder says of its clips, before any video is opened."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from cotrain.cache import Arrays, from_array, to_array

Unit = Literal["seconds", "frames"]


class Cut(NamedTuple):
    """The part of a video that a clip is."""

    start: float = 0
    stop: float | None = None  # one past its end; None for the video's own
    unit: Unit = "frames"


@dataclass(frozen=True)
class ClipList:
    """A list here has a value for each of C clips, or is empty. Files are named as `Files` names them."""

    videos: list[str]
    cuts: np.ndarray  # float64 [C, 3]: start, stop or NaN, and 1 where those are frames
    captions: list[list[str]]  # the wordings that a list gives
    sidecars: list[str | None]  # or else the file that holds the caption
    records: list[str | None]  # the JSON file that holds its fields, where there is no list
    lists: list[str]  # not by clip, and nor are the rest
    columns: list[str]
    notes: list[str]

    def cut(self, clip: int) -> Cut:
        start, stop, is_frames = self.cuts[clip].tolist()
        return Cut(start, None if np.isnan(stop) else stop, "frames" if is_frames else "seconds")

    def name(self, clip: int) -> str:
        """Its video, with any bounds in seconds or frames: `a.mp4#1.5-3s`, or `a.mp4#10-40`."""
        start, stop, unit = self.cut(clip)
        if not start and stop is None:
            return self.videos[clip]
        end = "" if stop is None else f"{stop:.10g}"
        return f"{self.videos[clip]}#{start:.10g}-{end}{'s' if unit == 'seconds' else ''}"

    def arrays(self) -> Arrays:
        return {"cuts": self.cuts, "rest": to_array({key: one for key, one in vars(self).items() if key != "cuts"})}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(cuts=arrays["cuts"], **from_array(arrays["rest"]))


def cut_array(cuts: list[Cut]) -> np.ndarray:
    return np.array([(start, stop, unit == "frames") for start, stop, unit in cuts], np.float64).reshape(-1, 3)
