"""What a video folder says of its clips, before any video is opened."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cotrain.formats.clips.sheet import Sheet

Unit = Literal["seconds", "frames"]


class Cut(NamedTuple):
    """The part of a video that a clip is."""

    start: float = 0
    stop: float | None = None  # one past its end; None for the video's own
    unit: Unit = "frames"


class Entry(NamedTuple):
    """One clip."""

    video: str  # as `Files` names it
    cut: Cut = Cut()
    captions: Sequence[str] = ()  # wordings of one caption
    sheet: Sheet | None = None  # the list that has it
    row: int = 0
