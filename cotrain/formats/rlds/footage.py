"""One camera's pictures in a record."""

import io
from dataclasses import dataclass, field

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.rlds.protobuf import Malformed, header, varints
from cotrain.formats.rlds.ranges import ReadAhead, read_ranges
from cotrain.formats.rlds.records import Extent, Kind, picture_edges
from cotrain.formats.rlds.values import Feature, decoded
from cotrain.media.clip import Clip
from cotrain.media.footage import EpisodeRows, Footage, Frames
from cotrain.media.memory import allocate_frames
from cotrain.media.pictures import decode_jpegs, decode_pictures
from cotrain.storage.file import RESTORE

_GAP_BYTES = 256 << 10  # the pictures between two that are wanted are read too, up to this size
_WALKED_BYTES = 8 << 20  # a request, where the index has no edges


@dataclass(frozen=True)
class RecordPictures(Footage):
    number: int  # the episode's
    camera: Feature
    extent: Extent
    edges: bytes = field(repr=False)  # `picture_edges` as uint32; without them, the pictures are walked at each read
    is_bgr: bool = False

    @property
    def place(self) -> tuple[object, ...]:
        return self.extent.start, self.extent.stop, self.is_bgr

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        where = f"{self.file}, episode {self.number}, {self.camera.name}"
        try:
            stored = self.file.read_with(lambda content: self._stored(content, rows, episode.length))
            if self.camera.encoding == "image":
                pictures = [(f"{where}, step {row}", content) for row, content in zip(rows, stored, strict=True)]
                in_yuv = None if self.is_bgr else decode_jpegs(self.file, pictures)
                clip = in_yuv or decode_pictures(self.file, pictures, len(rows))
            else:
                clip = self._from_tensors(stored)
        except Malformed as error:
            raise DataFault(f"{error}.", RESTORE, file=where).about(file=str(self.file)) from None
        if self.is_bgr:
            for picture in clip.pixels.reshape(len(rows), -1, 3):
                picture[:, 0], picture[:, 2] = picture[:, 2], picture[:, 0].copy()
        return Frames(clip, np.ones(len(rows), bool))

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        self.file.read_with(lambda content: self._stored(content, rows, episode.length))

    def _stored(self, content: io.RawIOBase, rows: np.ndarray, steps: int) -> list[bytes]:
        edges = np.frombuffer(self.edges, np.uint32)
        if not len(edges):
            read = ReadAhead(content, _WALKED_BYTES, self.extent.stop)
            edges = picture_edges(read, self.extent, self.camera.size or 0)
        if len(edges) - 1 != steps:
            raise Malformed(f"there are {len(edges) - 1} picture(s) for {steps} step(s)")
        ranges = np.stack([edges[rows], edges[rows + 1]], axis=1).astype(np.int64) + self.extent.start
        stored = read_ranges(content, ranges.tolist(), _GAP_BYTES)
        return [one[header(one)[1] :] for one in stored] if self.extent.kind == Kind.STRINGS else stored

    def _from_tensors(self, stored: list[bytes]) -> Clip:
        height, width, channels = self.camera.shape
        size = height * width * channels
        clip = Clip(allocate_frames(self.file, len(stored), height * width * 3), height, width, np.arange(len(stored)))
        for target, content in zip(clip.pixels, stored, strict=True):
            values = varints(content) if self.camera.encoding == "none" else decoded(self.camera, content, size)
            if len(values) != size or not 0 <= values.min() <= values.max() <= 255:
                raise Malformed(f"a picture is not {height}×{width}×{channels} bytes")
            target.reshape(-1, 3)[:] = values.reshape(-1, channels)[:, :3]
        return clip
