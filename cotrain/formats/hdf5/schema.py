"""A dataset's schema, from a few of its episodes."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import numpy as np

from cotrain import limits
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import NamedPart, NumericColumn
from cotrain.formats.hdf5.episodes import EpisodeGroup
from cotrain.formats.hdf5.footage import SIGNATURES, holds_entries, holds_pixels
from cotrain.formats.hdf5.options import DeclaredParts, Layout, parts_of
from cotrain.formats.hdf5.sandbox import OpenFile, with_file
from cotrain.formats.hdf5.tables import Recording, index_arrays, read_recording, read_wordings, stored_rows
from cotrain.recipe.embodiment import Piece
from cotrain.storage.base import RESTORE, LfsPointer

_SMALLEST_PICTURE_BYTES = 100
_DEPTH_MAP = bytes([16, 0])  # in a PNG's header: 16 bits, and grey


class Array(NamedTuple):
    shape: tuple[int, ...]
    kind: str  # as `sandbox_process` names it
    dtype: str
    head: bytes | None  # the start of its first row, if that may be a picture and can be read


@dataclass(frozen=True)
class Probe:
    """What one episode holds."""

    episode: EpisodeGroup
    arrays: Mapping[str, Array]
    length_from: str
    length: int
    cameras: Mapping[str, str]  # key -> short name
    columns: Mapping[str, NumericColumn]
    wordings: Mapping[str, int]  # by text: how many
    recording: Recording

    def why_unusable(self, camera: str) -> str | None:
        if (array := self.arrays.get(camera)) is None:  # a video
            return None
        if array.head == b"":
            return "its pictures are empty"
        if array.shape[0] < self.length - 1:
            return f"it has {array.shape[0]} frames for {self.length} rows, and frames are matched to rows by order"
        return None


def probe(episodes: Sequence[EpisodeGroup], location: str) -> list[Probe]:
    """Of those that can be read."""
    probes, faults = [], []
    for episode in episodes:
        try:
            probes.append(with_file(episode.file, partial(_probe, episode)))
        except LfsPointer:
            raise
        except DataFault as fault:
            faults.append(fault)
    if not probes:
        cause = f"none of the {len(faults)} episode(s) tried can be read. The first: {faults[0].cause}"
        raise CotrainError(cause, faults[0].advice, file=location)
    return probes


def usual_columns(probes: Sequence[Probe]) -> dict[str, NumericColumn]:
    """Every column that any episode has, as most have it."""
    found = [one.columns for one in probes]
    names = dict.fromkeys(name for one in found for name in one)
    return {name: Counter(one[name] for one in found if name in one).most_common(1)[0][0] for name in names}


def unusable_cameras(probes: Sequence[Probe]) -> dict[str, str]:
    """Why, by key. What is wrong in only some episodes is their own fault."""
    cameras = dict.fromkeys(key for one in probes for key in one.cameras)
    causes = {key: [one.why_unusable(key) for one in probes if key in one.cameras] for key in cameras}
    return {key: found[0] for key, found in causes.items() if found[0] and all(found)} | {
        key: "its pictures are not uint8 colour"
        for key, array in probes[0].arrays.items()
        if len(array.shape) > 2 and key not in cameras and math.prod(array.shape[1:]) > limits.VECTOR_WIDTH
    }


def camera_keys(probes: Sequence[Probe], unusable: Container[str]) -> dict[str, str]:
    """By short name, which is the whole key where two would share one."""
    names = {key: name for one in probes for key, name in one.cameras.items() if key not in unusable}
    uses = Counter(names.values())
    return {name if uses[name] == 1 else key: key for key, name in names.items()}


def declared_parts(
    parts: DeclaredParts, probes: Sequence[Probe], columns: Mapping[str, NumericColumn]
) -> dict[str, NamedPart]:
    """Those whose columns at least half of the episodes have."""
    found: dict[str, NamedPart] = {}
    for name, choices in parts.items():
        for part in choices:
            is_usual = 2 * sum(part.column in one.columns for one in probes) >= len(probes)
            if is_usual and part.column_width in (None, width := columns[part.column].width):
                piece = Piece(part.column, *(part.slice or (0, width)))
                found.setdefault(name, NamedPart(piece, part.absolute, part.rotation))
    return found


def _probe(episode: EpisodeGroup, opened: OpenFile) -> Probe:
    layout = episode.layout
    arrays = {
        name: Array(*array)
        for name, array in opened.ask("arrays", episode.group).items()
        if array[0] and not any(fnmatchcase(name, glob) for glob in layout.ignore)
    }
    cameras = dict(_cameras(layout, arrays))
    length_from = _length_from(episode, arrays, list(cameras))
    stored = stored_rows(opened, episode, length_from)
    columns = {
        name: NumericColumn(width, shape=shape[1:], dtype=dtype)
        for name, (shape, kind, dtype, _) in arrays.items()
        if kind in ("number", "uint8") and name not in cameras
        if layout.has_every_row(shape[0], stored) or (shape[0] and index_arrays(layout, name))
        if 0 < (width := math.prod(shape[1:])) <= limits.VECTOR_WIDTH
    }
    for part in (part for choices in layout.action.values() for part in choices):
        if part.column_width and not part.absolute and part.column in arrays and index_arrays(layout, part.column):
            columns.setdefault(part.column, NumericColumn(part.column_width))  # never commanded, so it is zero
    columns |= {name: NumericColumn(1, shape=()) for name in layout.fill if name not in arrays}
    for name, made in layout.columns.items():
        if all(array in columns and _is_in_range(opened, episode, array, made.from_range) for array in made.arrays):
            joined = [columns[array] for array in made.arrays]
            dtype = "float64" if made.from_range else np.result_type(*(one.dtype for one in joined)).name
            columns[name] = NumericColumn(sum(one.width for one in joined), dtype=dtype)
    for camera, template in layout.videos.items():
        if (video := episode.beside(template, camera=camera)) and episode.file.storage.has(video):
            cameras[camera] = camera
    length = max(0, stored - layout.spare_rows)
    wordings = {name: len(read_wordings(opened, episode, sources, length)) for name, sources in layout.texts.items()}
    return Probe(episode, arrays, length_from, length, cameras, columns, wordings, read_recording(opened, episode))


def _is_in_range(opened: OpenFile, episode: EpisodeGroup, array: str, bounds: tuple[float, float] | None) -> bool:
    if bounds is None:
        return True
    first = opened.ask("values", episode.inside(array), slice(0, 1))
    low, high = bounds
    return bool(first.size and (np.abs(first - (low + high) / 2) <= 0.75 * (high - low)).all())


def _cameras(layout: Layout, arrays: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    """Each key and short name. An array that the layout names need not begin like a picture."""
    taken = set()
    for template in layout.cameras or [None]:
        for key, (shape, kind, _, head) in arrays.items():
            parts = {} if template is None else parts_of(template, key)
            is_large = template is not None and (len(shape) == 1 or shape[1] >= _SMALLEST_PICTURE_BYTES)
            is_encoded = holds_entries(shape, kind) and _may_be_a_photograph(head or b"", kind, is_named=is_large)
            if parts is not None and key not in taken and (holds_pixels(shape, kind) or is_encoded):
                taken.add(key)
                yield key, parts.get("camera", posixpath.basename(key))


def _may_be_a_photograph(head: bytes, kind: str, *, is_named: bool) -> bool:
    if head.startswith(SIGNATURES):
        return not (head.startswith(b"\x89PNG") and head[24:26] == _DEPTH_MAP)
    is_text = kind == "bytes" and re.fullmatch(rb"[^\0-\x08\x0e-\x1f\xff]+\0*", head)
    return is_named and not is_text


def _length_from(episode: EpisodeGroup, arrays: Mapping[str, Array], cameras: Sequence[str]) -> str:
    layout = episode.layout
    filled = [name for name, array in arrays.items() if array.shape[0]]
    if layout.length_from:
        choices = [name for name in filled if fnmatchcase(name, layout.length_from)]
    else:
        columns = [part.column for parts in (*layout.state.values(), *layout.action.values()) for part in parts]
        declared = [layout.columns[name].arrays[0] if name in layout.columns else name for name in columns]
        usual = Counter(arrays[name].shape[0] for name in filled)
        numeric = sorted(set(filled) - set(cameras), key=lambda name: (-usual[arrays[name].shape[0]], name))
        filmed = {arrays[name].shape[0] for name in cameras}
        like_cameras = [name for name in numeric if arrays[name].shape[0] in filmed]
        choices = [name for name in (*declared, *like_cameras, *cameras, *numeric) if name in filled]
    if not choices:
        where = f"{episode.group!r} has" if episode.group else "it has"
        cause = f"{where} no rows in {layout.length_from or 'any array'}. Its arrays: {listing(arrays, 12)}."
        raise DataFault(cause, RESTORE, file=episode.file)
    return choices[0]
