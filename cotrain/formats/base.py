"""What cotrain asks of a dataset format, and the schema that one gives. Indexing and decoding are done above it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from cotrain.cache import digest
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.walk import first_names
from cotrain.recipe.embodiment import Piece
from cotrain.recipe.section import Section
from cotrain.storage.base import File, Storage
from cotrain.video.frames import Footage

_EVALUATION_SPLITS = ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation")

Columns = dict[str, np.ndarray]  # float64 [rows, width] by name; NaN where a value is null


def is_evaluation_split(name: str) -> bool:
    return name.lower() in _EVALUATION_SPLITS


@dataclass(frozen=True)
class NamedPart:
    """A state or action part that the dataset itself declares."""

    piece: Piece
    absolute: bool = True
    rotation: str | None = None

    @classmethod
    def of(cls, column: str, start: int, stop: int, *, absolute: bool = True, rotation: str | None = None) -> Self:
        """Some dimensions of a column. `absolute` is false for deltas, and `rotation` is as in an embodiment."""
        return cls(Piece(column, start, stop), absolute, rotation)


@dataclass(frozen=True)
class NumericColumn:
    width: int
    dimension_names: tuple[str, ...] | None = None
    shape: tuple[int, ...] | None = None  # of one row as stored, () for a scalar; None stands for (width,)
    dtype: str = "float32"  # numpy's name for the stored type
    is_sparse: bool = False  # whether NaN is a row with no value, and no bad data
    steps_per_second: float | None = None  # of a model's labels, where that is not the dataset's fps


@dataclass(frozen=True)
class Schema:
    """What a dataset really holds, whatever it declares."""

    fps: float
    robot_type: str | None
    columns: Mapping[str, NumericColumn]
    cameras: Mapping[str, str]  # short name -> key; all that can be shown, in the dataset's order
    unusable_cameras: Mapping[str, str]  # key -> why
    state_parts: Mapping[str, NamedPart]
    action_parts: Mapping[str, NamedPart]
    texts: Mapping[str, str]  # name -> the source of text that it stands for
    parts_file: str = "metadata"  # where the format declares parts, for messages
    named_only_cameras: Mapping[str, str] = field(default_factory=dict)  # key -> why only a view that names it shows it
    named_only_texts: frozenset[str] = frozenset()  # names in `texts` that are never taken by default
    named_only_columns: frozenset[str] = frozenset()  # those that are never taken for state or action by default
    evaluation_splits: Mapping[str, tuple[range, ...]] = field(default_factory=dict)  # by name: episode numbers
    filler_actions: tuple[int, ...] = ()  # the rows of each episode, such as -1, whose action is no command
    notes: tuple[str, ...] = ()  # where the metadata disagrees with itself or with the files
    bottom_up_cameras: frozenset[str] = frozenset()  # keys: stored bottom row first, so their views are flipped
    bgr_cameras: frozenset[str] = frozenset()  # keys: stored as BGR arrays. Their footage gives RGB; serving must swap

    @classmethod
    def of(
        cls,
        *,
        fps: float,
        cameras: Iterable[str],
        columns: Mapping[str, int] | None = None,
        texts: Iterable[str] = (),
        state: Mapping[str, NamedPart] | None = None,
        action: Mapping[str, NamedPart] | None = None,
    ) -> Self:
        """From plain names. `columns` gives each numeric column's width, and `state` and `action` any parts."""
        numeric = {name: NumericColumn(width) for name, width in (columns or {}).items()}
        views, sources = {name: name for name in cameras}, {name: name for name in texts}
        return cls(fps, None, numeric, views, {}, state or {}, action or {}, sources)

    @property
    def colour_cameras(self) -> list[str]:
        """The short names of those that are taken where an embodiment lists no views."""
        return [name for name, key in self.cameras.items() if key not in self.named_only_cameras]

    @property
    def left_out_cameras(self) -> dict[str, str]:
        """By key, why each of the others is not."""
        return {**self.unusable_cameras, **self.named_only_cameras}

    def parts(self, kind: str) -> Mapping[str, NamedPart]:
        return self.state_parts if kind == "state" else self.action_parts


@dataclass(frozen=True)
class Listing:
    """A dataset's episodes, as its metadata lists them."""

    numbers: Sequence[int] | np.ndarray  # distinct and rising
    lengths: Sequence[int] | np.ndarray | None = None  # declared rows; they count only where a table cannot be read
    discarded: Collection[int] = ()  # numbers that the dataset itself says not to use
    barred_starts: Mapping[int, np.ndarray] = field(default_factory=dict)  # by number: rows where no window starts
    barred_by: str = "its metadata"  # for messages


@dataclass(frozen=True)
class Table:
    """One episode's rows."""

    length: int
    numbers: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column: [length, width]
    texts: Mapping[str, Sequence[str | None] | np.ndarray] = field(default_factory=dict)  # by source: one for each row
    first_row: int = 0  # in a file that episodes share; it is handed back to `Format.rows`


class RecordedRows(NamedTuple):
    """How an episode's rows stand to the frames as they were recorded, by which annotations go."""

    shown: np.ndarray  # int64 [length]: each row's frame, counted from the episode's first
    own: int  # how many frames the episode has
    first: int  # where it is a segment of a video: its first frame in that
    total: int  # and the video's frames


@dataclass(frozen=True)
class Settings:
    """What a recipe says about how to read a dataset."""

    fps: float | None = None
    options: Any = None  # an instance of the format's `options_type`
    file: str | None = None  # its name in the storage, where `path` is one file; the storage is then its folder
    rate: float | None = None  # steps a second that are wanted; only a format that `resamples` is told


class NeedsOptions(CotrainError):
    """The dataset is likely to open with these further `options`, which `cotrain init` drafts."""

    options: Mapping[str, Any]


def recording_key(location: str, *more: object) -> int:
    """Below 2**60, and the same by whichever link a file is reached."""
    return int(digest(location if "://" in location else os.path.realpath(location), *more)[:15], 16)


def whole_recordings(keys: np.ndarray) -> np.ndarray:
    """The `Format.extents` of episodes that are each a recording, from int64 [E]."""
    return np.stack([keys, np.zeros_like(keys), np.ones_like(keys)], axis=1)


class Format(ABC):
    """Reads one dataset. A subclass sets `marker` or `suffixes`, and implements the four abstract methods.

    `episode` is always the dataset's own number. Read files through `self.storage`. Raise `DataFault` for a bad
    episode and nothing else, so that a bug is never counted as bad data.
    """

    marker: ClassVar[str] = ""  # a file that every dataset of this format has
    suffixes: ClassVar[tuple[str, ...]] = ()  # in lower case: of the files that can be a recipe's `path` by themselves
    options_type: ClassVar[type[Section] | None] = None  # a format that has one takes `fps` and `options`
    resamples: ClassVar[bool] = False  # whether its episodes differ in rate, so that it brings them to one itself
    version: ClassVar[int] = 1  # raise it when the same files would be read differently, to renew the cache
    fetches_at_once: ClassVar[int] = 16  # threads that read the coming windows of a remote dataset
    hub_tags: ClassVar[Sequence[str]] = ()  # the revisions to try, in order, when a hub address names none
    needs_footage = True  # false in a run from stored latents, where the videos may be absent

    def __init__(self, storage: Storage, settings: Settings = Settings()) -> None:
        self.storage, self.settings = storage, settings

    @classmethod
    def recognises(cls, storage: Storage) -> bool:
        """Whether a folder is a dataset of this format. It is asked of any folder, so it must be quick."""
        if cls.marker:
            return storage.has(cls.marker)
        return any(name.lower().endswith(cls.suffixes) for name in first_names(storage))

    @classmethod
    def sought(cls) -> str:
        """What `recognises` looks for, for the message about an unknown folder."""
        return cls.marker or f"{' or '.join(cls.suffixes)} files"

    @classmethod
    def open(
        cls,
        storage: Storage,
        fps: float | None,
        options: Mapping[str, Any],
        file: str | None = None,
        rate: float | None = None,
    ) -> Self:
        """With the recipe's `fps` and `options`."""
        if cls.options_type is not None:
            parsed = cls.options_type.parse(options, f"{storage.file(file) if file else storage.location}: options")
            return cls(storage, Settings(fps, parsed, file, rate if cls.resamples else None))
        if fps is not None or options:
            raise CotrainError(
                "its format takes neither `fps` nor `options`.",
                "Remove them. To sample at another rate, set `rate`.",
                file=storage.location,
            )
        return cls(storage, Settings(file=file)) if file else cls(storage)

    @property
    def location(self) -> str:
        """The recipe's `path`."""
        return str(self.storage.file(self.settings.file)) if self.settings.file else self.storage.location

    def frame_rate(self, stored: float | None = None, why: str = "its files store no frame rate") -> float:
        """The recipe's `fps`, or else the one that is `stored`. A rate is never guessed."""
        if fps := self.settings.fps or stored:
            return fps
        if self.options_type is None:
            advice = "For a recipe to give `fps`, set `options_type` on its class, if only to an empty `Section`."
            raise CotrainError(f"{why}, and {type(self).__name__} takes no `fps`.", advice, file=self.location)
        raise CotrainError(
            f"{why}.",
            "Give the dataset its frames a second: `fps: N` in the recipe, or datasets.0.fps=N on the command line.",
            file=self.location,
        )

    @abstractmethod
    def episodes(self) -> Listing: ...

    @abstractmethod
    def schema(self, episodes: np.ndarray) -> Schema:
        """Of the episodes in use. It is called once, before any table is asked for."""

    @abstractmethod
    def table(self, episode: int, columns: Sequence[str], texts: Sequence[str]) -> Table:
        """With at least these columns and sources of text."""

    @abstractmethod
    def footage(self, episode: int, camera: str) -> Footage:
        """Where the camera's frames are, such as a `Video`. This opens nothing."""

    # The rest have defaults, which a format overrides to be faster or to give better messages.

    def tables(
        self, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        """Each episode with its table, in any fixed order."""
        for episode in episodes.tolist():
            try:
                yield episode, self.table(episode, columns, texts)
            except DataFault as fault:
                yield episode, fault

    def episodes_by_table(self, episodes: np.ndarray) -> Iterable[list[int]]:
        """The episodes that share a file, group by group in the order of `tables`. Long work is cut between groups."""
        return (list(group) for _, group in groupby(episodes.tolist(), lambda one: self.table_name(one) or one))

    def rows(self, episode: int, columns: Sequence[str], rows: range, first_row: int) -> Mapping[str, np.ndarray]:
        """Some rows of an episode's columns."""
        numbers = self.table(episode, columns, []).numbers
        return {name: numbers[name][rows.start : rows.stop] for name in columns}

    def files(self, episodes: np.ndarray) -> Iterable[str]:
        """The names of the files that these episodes' tables come from. A change to one renews the cache."""
        return self.storage.names()

    def content_key(self) -> str:
        """Changes whenever the tables would, for a format that keeps track of more than its `files`."""
        return ""

    def fetch(self, episodes: np.ndarray, cameras: Sequence[str]) -> None:  # noqa: B027
        """Tell the storage which files are about to be read."""

    def table_name(self, episode: int) -> str | None:
        """The one of `files` that holds the episode's rows. Without it, every read is checked by checksum."""
        return None

    def table_file(self, episode: int) -> str:
        """Where the episode's table is, for messages."""
        name = self.table_name(episode)
        return self.location if name is None else str(self.storage.file(name))

    def extents(self, episodes: np.ndarray) -> np.ndarray:
        """int64 [E, 3]: a key of each episode's recording, its first frame in that, and one past its last.

        Episodes whose extents overlap are held out together. By default each is a recording of its own.
        """
        return whole_recordings(recording_key(self.location, self.settings.options) + episodes)

    def recorded_rows(self, episode: int, length: int) -> RecordedRows:
        """For a format that `resamples`, or that cuts episodes from longer videos."""
        return RecordedRows(np.arange(length), length, 0, length)

    def annotation_files(self) -> list[File]:
        """Parquet files of further columns that the dataset itself holds."""
        return []

    def episode_names(self, episodes: np.ndarray) -> list[str] | None:
        """For a format whose numbers shift when a file is added: a name for each that does not, such as its path."""
        return None

    def episode_field_names(self) -> list[str]:
        """What the metadata says of whole episodes, by which a recipe's `where` can choose among them."""
        return []

    def episode_fields(self, names: Sequence[str]) -> dict[str, list]:
        """Of these fields, a value for each of `episodes().numbers`, in that order; None where there is none."""
        return {}

    def fields_of(self, episodes: np.ndarray, names: Sequence[str]) -> dict[str, list]:
        """As `episode_fields`, for some episodes. A format overrides it where the others would be dear to read."""
        rows = np.searchsorted(self.episodes().numbers, episodes).tolist()
        return {name: [every[row] for row in rows] for name, every in self.episode_fields(names).items()}

    def stored_quantiles(self) -> Mapping[str, tuple[np.ndarray, np.ndarray]]:
        """The q01 and q99 that the dataset claims for its columns, which `cotrain check` compares with the truth."""
        return {}
