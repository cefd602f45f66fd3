"""What the rest of cotrain needs from a dataset. Another format would implement `Dataset` and `Reader`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cotrain.clip import Clip
from cotrain.datasets.index import EpisodeIndex
from cotrain.errors import DataFault
from cotrain.recipe.robot import Piece

Columns = dict[str, np.ndarray]  # float64 [rows, width] by name; NaN where a value is null


@dataclass(frozen=True)
class NamedPart:
    """A state or action part that the dataset itself declares."""

    piece: Piece
    absolute: bool = True
    rotation: str | None = None


@dataclass(frozen=True)
class NumericColumn:
    width: int
    dimension_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Schema:
    """What a dataset really holds, whatever it declares."""

    fps: float
    robot_type: str | None
    columns: Mapping[str, NumericColumn]
    cameras: Mapping[str, str]  # short name -> key; colour cameras that have files, in the dataset's order
    unusable_cameras: Mapping[str, str]  # key -> why
    state_parts: Mapping[str, NamedPart]
    action_parts: Mapping[str, NamedPart]
    texts: Mapping[str, str]  # name -> the source of text that it stands for

    def parts(self, kind: str) -> Mapping[str, NamedPart]:
        return self.state_parts if kind == "state" else self.action_parts


@dataclass(frozen=True)
class Frames:
    """One camera's pictures for the rows asked for."""

    clip: Clip
    real: np.ndarray  # bool [rows]: false where the frame is missing and the one before stands in
    adjustment: str | None = None  # what had to be tolerated, worded alike for every file that needs it


class Reader(Protocol):
    """Reads a dataset's chosen episodes. `episode` is a place in `index`, not the dataset's own number.

    Every method raises `DataFault` for a bad file, and may be called from several threads.
    """

    @property
    def index(self) -> EpisodeIndex: ...

    def numbers(self, episode: int, columns: Sequence[str], start: int, stop: int) -> Columns: ...

    def whole_episodes(self, episodes: np.ndarray, columns: Sequence[str]) -> Iterator[tuple[int, Columns | DataFault]]:
        """Each episode's columns, in any order, reading each file once."""

    def frames(self, episode: int, camera: str, rows: np.ndarray) -> Frames:
        """`rows` is int64, strictly rising."""

    def examine(self, episode: int, camera: str) -> str | None:
        """Check cheaply that a camera's frames are there to the episode's end. Returns any `Frames.adjustment`."""

    def file(self, episode: int, camera: str | None = None) -> str:
        """Where the episode's table, or one camera of it, is stored: for messages."""


class Dataset(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def notes(self) -> Sequence[str]:
        """What was adjusted in opening it."""

    def stored_quantiles(self) -> Mapping[str, tuple[np.ndarray, np.ndarray]]:
        """The q01 and q99 that the dataset claims for its columns."""

    def reader(self, *, cameras: Sequence[str], columns: Sequence[str], texts: Sequence[str]) -> Reader:
        """Index the tables. `columns` go into the index's checksum, and `texts` divide episodes into spans."""
