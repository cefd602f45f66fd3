"""One shard, with its index and its pictures. Each part of the index is cached when it is done."""

import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from cotrain import limits
from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.errors import DataFault
from cotrain.formats.rlds.records import (
    Extent,
    ListKind,
    Malformed,
    ReadAhead,
    extents,
    header,
    picture_edges,
    read_ranges,
    records,
    varints,
    verify,
)
from cotrain.formats.rlds.values import Feature, Record, Stored, decoded
from cotrain.storage.base import RESTORE, File, FileInfo, Missing, changed, refuse_pointer
from cotrain.video.frames import Clip, EpisodeRows, Footage, Frames, allocate_frames
from cotrain.video.images import decode_jpegs, decode_pictures

Compute = Callable[[io.RawIOBase], Arrays]

_VERSION = 1  # of what is cached
_NEARBY_BYTES = 64 << 10  # reading so much costs about what another request does
_PICTURE_BYTES = 8 * limits.MIB  # a request, while pictures are located
_MOST_KEPT_BYTES = 64 * limits.MIB  # of one shard's numbers or texts

_GAP_BYTES = 256 << 10  # the pictures between two that are wanted are read too, up to this size
_WALKED_BYTES = 8 << 20  # a request, where the index has no edges


@dataclass(frozen=True)
class _Layout:
    """Of one version of a shard, in which R records were found."""

    identity: FileInfo
    starts: np.ndarray  # int64 [R]: of the payloads
    extents: np.ndarray  # uint32 [R, keys, 3]: each key's `Extent`, counted from the payload's start
    faults: dict[str, str]  # why a record cannot be read, by its place; under "rest", why no more were found
    pictures: dict[str, Arrays] = field(default_factory=dict)  # by camera, filled as they are asked for


class Shard:
    """`episode` is the dataset's own number. `keys` are all that may be asked for."""

    def __init__(self, file: File, episodes: range, keys: Sequence[str], *, verifies: bool) -> None:
        self.file, self.episodes, self._keys, self._verifies = file, episodes, keys, verifies
        self._held: _Layout | None = None

    @contextmanager
    def blamed(self, episode: int) -> Iterator[None]:
        """Bad bytes inside the block are this episode's fault."""
        try:
            yield
        except Malformed as error:
            raise DataFault(f"episode {episode} cannot be read: {error}.", RESTORE, file=self.file) from None

    def extents(self, episode: int, keys: Sequence[str]) -> list[Extent]:
        return self._extents(self._layout(), episode, keys)

    def read(self, keys: Sequence[str], places: Sequence[Extent]) -> Record:
        with self.file.open() as content:
            parts = read_ranges(content, [(place.start, place.stop) for place in places], _NEARBY_BYTES)
        return {key: Stored(place.kind, part) for key, place, part in zip(keys, places, parts, strict=True)}

    def reader(self, keys: Sequence[str], wanted: int) -> Callable[[int], Record]:
        """Gives an episode's values. If most episodes are `wanted`, it gets them all now, by way of the cache."""
        layout = self._layout()
        sizes = np.diff(layout.extents[:, [self._keys.index(key) for key in keys], 1:].astype(np.int64))
        if not keys or 2 * wanted < len(self.episodes) or sizes.sum() > _MOST_KEPT_BYTES:
            return lambda episode: self.read(keys, self._extents(layout, episode, keys))
        kept = self._cached("values", keys, layout.identity, lambda content: self._gather(content, layout, keys))
        joined = zlib.decompress(kept["deflated"].tobytes())
        starts: list[list[int]] = (np.cumsum(sizes, dtype=np.int64).reshape(sizes.shape) - sizes)[..., 0].tolist()

        def record(episode: int) -> Record:
            places = self._extents(layout, episode, keys)
            return {
                key: Stored(place.kind, joined[start : start + place.stop - place.start])
                for key, place, start in zip(keys, places, starts[episode - self.episodes.start], strict=True)
            }

        return record

    def pictures(self, episode: int, camera: Feature) -> tuple[Extent, np.ndarray]:
        """Where a camera's pictures are, and their `picture_edges` as uint32; no edges if they are damaged."""
        layout, record = self._layout(), episode - self.episodes.start
        [extent] = self._extents(layout, episode, camera.keys)
        if (located := layout.pictures.get(camera.name)) is None:
            layout.pictures[camera.name] = located = self._located(layout, camera)
        return extent, located["edges"][located["starts"][record] : located["starts"][record + 1]]

    def locate(self, camera: Feature) -> None:
        """Put a camera's pictures into the cached index."""
        self._located(self._layout(), camera)

    def _located(self, layout: _Layout, camera: Feature) -> Arrays:
        """This reads all of the camera's bytes, as only a picture's header says where the next one is."""

        def walk(content: io.RawIOBase) -> Arrays:
            edges = [np.zeros(0, np.uint32)] * (len(layout.starts) + 1)
            for record, episode in enumerate(self.episodes[: len(layout.starts)], start=1):
                try:
                    [extent] = self._extents(layout, episode, camera.keys)
                    read = ReadAhead(content, _PICTURE_BYTES, extent.stop)
                    edges[record] = picture_edges(read, extent, camera.size or 0).astype(np.uint32)
                except Malformed:  # reading the footage meets it again, and says why
                    continue
            return {"edges": np.concatenate(edges), "starts": np.cumsum([len(one) for one in edges])}

        return self._cached("pictures", (camera.keys, camera.size), layout.identity, walk)

    def _layout(self) -> _Layout:
        """Of the file as it is now."""
        identity, layout = self._identity(), self._held
        if layout is None or layout.identity != identity:
            found = self._cached("layout", (), identity, self._walk)
            self._held = layout = _Layout(identity, found["starts"], found["extents"], from_array(found["faults"]))
        return layout

    def _walk(self, content: io.RawIOBase) -> Arrays:
        size, wanted = content.seek(0, os.SEEK_END), {key.encode(): at for at, key in enumerate(self._keys)}
        read = ReadAhead(content, _NEARBY_BYTES, size)
        refuse_pointer(self.file, read(0, 64))
        starts: list[int] = []
        places: list[np.ndarray] = []
        faults = {}
        try:
            for start, stop in records(read, size):
                if len(starts) == len(self.episodes):  # which of them are the listed ones cannot be known
                    starts, places = [], []
                    raise Malformed(f"the shard has more than the {len(self.episodes)} record(s) listed for it")
                starts.append(start)
                places.append(np.zeros((len(wanted), 3), np.uint32))
                try:
                    if self._verifies:
                        verify(read, start, stop)
                    for key, (kind, first, end) in extents(read, start, stop, wanted).items():
                        places[-1][wanted[key]] = kind, first - start, end - start
                except Malformed as error:
                    faults[str(len(starts) - 1)] = str(error)
            faults["rest"] = f"the shard has only {len(starts)} of the {len(self.episodes)} record(s) listed for it"
        except Malformed as error:
            faults["rest"] = str(error)
        return {
            "starts": np.array(starts, np.int64),
            "extents": np.array(places, np.uint32).reshape(len(starts), len(wanted), 3),
            "faults": to_array(faults),
        }

    def _extents(self, layout: _Layout, episode: int, keys: Sequence[str]) -> list[Extent]:
        record = episode - self.episodes.start
        if record >= len(layout.starts):
            raise Malformed(layout.faults["rest"])
        start, own = int(layout.starts[record]), layout.extents[record]
        if not own.any():
            raise Malformed(layout.faults.get(str(record), "it has none of the declared features"))
        places = (own[self._keys.index(key)].tolist() for key in keys)
        return [Extent(kind, start + first, start + end) for kind, first, end in places]

    def _gather(self, content: io.RawIOBase, layout: _Layout, keys: Sequence[str]) -> Arrays:
        """All records' values end to end. They are deflated, as a text is repeated at every step."""
        places = layout.extents[:, [self._keys.index(key) for key in keys], 1:] + layout.starts[:, None, None]
        try:
            parts = read_ranges(content, places.reshape(-1, 2).tolist(), _NEARBY_BYTES)
        except Malformed:
            raise changed(self.file, "it was cut while it was indexed") from None
        return {"deflated": np.frombuffer(zlib.compress(b"".join(parts), 1), np.uint8)}

    def _cached(self, part: str, subject: object, identity: FileInfo, compute: Compute) -> Arrays:
        def of_that_version() -> Arrays:
            arrays = self.file.read_with(compute)
            if self._identity() != identity:
                raise changed(self.file, "it changed while it was indexed")
            return arrays

        key = digest(_VERSION, str(self.file), identity, len(self.episodes), self._keys, self._verifies, subject)
        return cached(f"rlds-{part}", key, of_that_version)

    def _identity(self) -> FileInfo:
        if (identity := self.file.info()) is None:
            span = f"{self.episodes.start}:{self.episodes.stop}"
            advice = f'Download it, or add "{span}" to `exclude_episodes`.'
            raise Missing("the file is missing.", advice, file=self.file)
        return identity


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
        return [one[header(one)[1] :] for one in stored] if self.extent.kind == ListKind.STRINGS else stored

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
