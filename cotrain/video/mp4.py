"""The frames' times as the header of an MP4 or MOV file lists them. PyAV gives them only by reading every frame."""

import io
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cotrain import limits

_LONGEST_STEP = 2**31  # in ticks; FFmpeg corrects longer ones
_HEADER_BYTES = 64 * limits.MIB  # some five million frames
_MOST_BOXES = 1000  # side by side; a fragmented file has more, but after its header


class Samples(NamedTuple):
    ticks: np.ndarray  # int64 [frames], in decoding order: presentation times, counted from the first's
    keyframes: np.ndarray  # indices into `ticks`, rising


class _Box(NamedTuple):
    """Where a box's content lies in the file, in bytes."""

    file: io.RawIOBase | io.BytesIO
    start: int
    stop: int

    def children(self) -> Iterator[tuple[bytes, "_Box"]]:
        offset = self.start
        for _ in range(_MOST_BOXES):
            if offset + 8 > self.stop:
                return
            self.file.seek(offset)
            if len(header := self.file.read(16)) < 8:
                return
            size, name = struct.unpack_from(">I4s", header)
            size, skipped = (int.from_bytes(header[8:]), 16) if size == 1 else (size or self.stop - offset, 8)
            if size < skipped:
                return
            yield name, _Box(self.file, offset + skipped, offset + size)
            offset += size

    def child(self, name: bytes) -> "_Box":
        for found, box in self.children():
            if found == name:
                return box
        raise KeyError(name)

    def read(self, most: int = _HEADER_BYTES) -> bytes:
        self.file.seek(self.start)
        return self.file.read(min(self.stop - self.start, most))

    def table(self, row: str) -> np.ndarray:
        content = self.read()
        return np.frombuffer(content, row, int.from_bytes(content[4:8]), offset=8)

    def timescale(self) -> int:
        """Of a movie's or a track's header, in ticks a second."""
        content = self.read(24)
        return int.from_bytes(content[20:24] if content[:1] == b"\1" else content[12:16])


def is_cut(file: io.RawIOBase) -> bool:
    whole = _whole(file)
    return any(box.stop > whole.stop for _, box in whole.children())


def listed_samples(file: io.RawIOBase, count: int) -> Samples | None:
    """Of the first video track, which has `count` frames. None unless the header settles when each is shown."""
    whole = _whole(file)
    if not 0 < count <= min(whole.stop, limits.EPISODE_ROWS):
        return None
    try:
        header = whole.child(b"moov")
        if header.stop - header.start > _HEADER_BYTES:
            return None
        movie = list(_whole(io.BytesIO(header.read())).children())
        if b"mvex" in dict(movie):  # more frames follow in fragments
            return None
        for track in (dict(box.children()) for name, box in movie if name == b"trak"):
            media = dict(track[b"mdia"].children())
            if media[b"hdlr"].read(12)[8:] == b"vide":
                tables = dict(media[b"minf"].child(b"stbl").children())
                ticks, steps = _presentation_times(tables, count)
                keyframes = tables[b"stss"].table(">u4") - 1 if b"stss" in tables else np.arange(count)
                if b"edts" in track:
                    scale = media[b"mdhd"].timescale() / dict(movie)[b"mvhd"].timescale()
                    start, stop = _edit(track[b"edts"].child(b"elst"), scale)
                    # FFmpeg also stops at a keyframe that lasts to the edit's end.
                    ends = (ticks + steps)[keyframes[keyframes < count - 1]]
                    if not 0 <= start <= ticks.min() or max(ticks.max(), ends.max(initial=0)) + 1 > stop:
                        return None
                return Samples(ticks - ticks[0], keyframes[keyframes < count])
    except (KeyError, ValueError, ArithmeticError):  # an odd header: what FFmpeg makes of it is what counts
        return None
    return None


def _whole(file: io.RawIOBase | io.BytesIO) -> _Box:
    return _Box(file, 0, file.seek(0, os.SEEK_END))


def _presentation_times(tables: dict[bytes, _Box], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's time, and the step from its decoding time to the next."""
    steps = _expanded(tables[b"stts"].table(">u4,>u4"), count)
    if int.from_bytes(tables[b"stsz"].read(12)[8:]) != count or steps.max() >= _LONGEST_STEP:
        raise ValueError("the tables disagree")
    offsets = _expanded(tables[b"ctts"].table(">u4,>i4"), count) if b"ctts" in tables else 0
    return np.cumsum(steps) - steps + offsets, steps


def _expanded(runs: np.ndarray, count: int) -> np.ndarray:
    """int64 [count], from pairs of a length and a value."""
    if runs["f0"].sum() != count:
        raise ValueError("the tables disagree")
    return np.repeat(runs["f1"].astype(np.int64), runs["f0"])


def _edit(edit_list: _Box, scale: float) -> tuple[int, float]:
    """The one stretch of the track that is shown, in its ticks. `scale` is how many make one of the movie's."""
    edits = edit_list.table(">u8,>i8,>i4" if edit_list.read(1) == b"\1" else ">u4,>i4,>i4").tolist()
    if len(edits) == 2 and edits[0][1] == -1:  # a pause before the first frame
        del edits[0]
    if len(edits) != 1:
        raise ValueError("several stretches")
    duration, start, _ = edits[0]
    return start, start + duration * scale
