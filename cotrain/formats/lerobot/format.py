"""LeRobot behind the format protocol."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from cotrain.cache import digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import Columns, Format, Listing, Schema, Table
from cotrain.formats.lerobot.footage import CLOCKS, ArrayPictures, TablePictures, Timestamps, Unlocated
from cotrain.formats.lerobot.locations import STEP_FILTER, read_barred_starts, read_catalogue, reconciled
from cotrain.formats.lerobot.metadata import INFO, VERSIONS, read_info, read_modality
from cotrain.formats.lerobot.schema import probe
from cotrain.formats.lerobot.tables import TextSource, read_tables, text_files
from cotrain.formats.parquet import numbers_of, read_rows
from cotrain.parallel import map_ahead
from cotrain.storage.base import File, Stamps, Storage
from cotrain.storage.text_files import read_json
from cotrain.video.decode import Video
from cotrain.video.frames import Footage

_STATS = "meta/stats.json"
_TABLES_AHEAD = 2  # network storage is slow to answer


class LeRobot(Format):
    marker = INFO
    version = 2
    hub_tags = tuple(f"v{version}" for version in reversed(VERSIONS))

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._info = read_info(storage)
        self._catalogue = read_catalogue(storage, self._info)
        self._sources: tuple[str, list[TextSource]] = "", []

    def episodes(self) -> Listing:
        catalogue, discarded = self._catalogue, self._info.discarded_episode_indices
        return Listing(
            catalogue.ids, catalogue.declared_lengths, discarded, read_barred_starts(self.storage), STEP_FILTER
        )

    def schema(self, episodes: np.ndarray) -> Schema:
        storage, in_use = self.storage, np.isin(self._catalogue.ids, episodes)
        self._catalogue, notes = reconciled(storage, self._info, self._catalogue, in_use)
        modality, catalogue = read_modality(storage), self._catalogue.only(in_use)
        self._schema, self._cameras = probe(storage, self._info, modality, catalogue, needs_videos=self.needs_footage)
        return replace(self._schema, notes=tuple(notes))

    def episode_field_names(self) -> list[str]:
        """Of the episode list's fields that hold a scalar, a text or a list of texts. Nested ones are `outer.inner`."""
        return self._catalogue.episode_list.plain_fields

    def episode_fields(self, names: Sequence[str]) -> dict[str, list]:
        """For each name, a value for each of `episodes().numbers`; None where an episode has none."""
        episode_list, known = self._catalogue.episode_list, self.episode_field_names()
        if unknown := [name for name in names if name not in known]:
            file = self.storage.file(episode_list.name)
            raise CotrainError(f"has no field {listing(unknown)}.", f"Name one of: {listing(known)}.", file=file)
        numbers = self._catalogue.ids.tolist()
        return {name: [values[number] for number in numbers] for name, values in episode_list.fields(names).items()}

    def table(self, episode: int, columns: Sequence[str], texts: Sequence[str]) -> Table:
        [(_, table)] = self.tables(np.array([episode]), columns, texts)
        if isinstance(table, DataFault):
            raise table
        return table

    def footage(self, episode: int, camera: str) -> Footage:
        if camera in self._cameras.encoded:
            return TablePictures(self._file(episode), camera, episode)
        if camera in self._cameras.arrays:
            return ArrayPictures(self._file(episode), camera, self._info.features[camera].sides)
        if not self._catalogue.is_located(self._index(episode), camera):
            fault = self._catalogue.unlocated(self._index(episode), camera)
            return Unlocated(self._file(episode, camera), fault.cause, fault.advice)
        clocks = tuple(name for name in CLOCKS if name in self._schema.columns)
        timestamps = Timestamps(self._file(episode), clocks) if clocks else None
        return Video(self._file(episode, camera), self._catalogue.segment(self._index(episode), camera), timestamps)

    def tables(
        self, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        storage, catalogue, known = self.storage, self._catalogue, self._schema.columns
        widths = {name: known[name].width for name in columns}
        sources = self._text_sources(texts) if texts else []
        by_file = map_ahead(
            lambda group: read_tables(storage.file(group[0]), group[1], catalogue, widths, sources),
            catalogue.by_table(np.searchsorted(catalogue.ids, episodes)),
            _TABLES_AHEAD,
        )
        return chain.from_iterable(by_file)

    def episodes_by_table(self, episodes: np.ndarray) -> Iterable[list[int]]:
        ids = self._catalogue.ids
        return (ids[group].tolist() for _, group in self._catalogue.by_table(np.searchsorted(ids, episodes)))

    def rows(self, episode: int, columns: Sequence[str], rows: range, first_row: int) -> Columns:
        table = read_rows(file := self._file(episode), columns, first_row + rows.start, first_row + rows.stop)
        return {name: numbers_of(table, name, file, self._schema.columns[name].width) for name in columns}

    def files(self, episodes: np.ndarray) -> Iterable[str]:
        tables = (name for name, _ in self._catalogue.by_table(np.searchsorted(self._catalogue.ids, episodes)))
        return chain(tables, text_files(self._schema.texts.values()), self._catalogue.episode_list.tables)

    def fetch(self, episodes: np.ndarray, cameras: Sequence[str]) -> None:
        indices = np.searchsorted(self._catalogue.ids, episodes)
        filmed = [camera for camera in cameras if camera not in self._cameras.encoded | self._cameras.arrays]
        videos = (self._catalogue.file_name(index, camera) for camera in filmed for index in indices)
        self.storage.fetch(chain(self.files(episodes), videos))

    def annotation_files(self) -> list[File]:
        names = [name for name in self.storage.names("scores") if name.endswith(".parquet") and "/." not in name]
        self.storage.fetch(names)
        return list(map(self.storage.file, names))

    def table_name(self, episode: int) -> str:
        return self._catalogue.file_name(self._index(episode))

    def stored_quantiles(self) -> Mapping[str, tuple[np.ndarray, np.ndarray]]:
        stored = read_json(self.storage.file(_STATS)) if self.storage.has(_STATS) else {}
        found = {}
        for name, column in self._schema.columns.items():
            if isinstance(entry := stored.get(name), dict) and "q01" in entry and "q99" in entry:
                try:
                    low, high = np.array([entry["q01"], entry["q99"]], np.float64).reshape(2, column.width)
                except (TypeError, ValueError, OverflowError):
                    raise CotrainError(
                        f"q01 and q99 of {name!r} are not {column.width} numbers each.",
                        "cotrain computes its own; other loaders need them fixed.",
                        file=self.storage.file(_STATS),
                    ) from None
                found[name] = low, high
        return found

    def _text_sources(self, texts: Sequence[str]) -> list[TextSource]:
        """Kept while their files stay the same, as a long list of tasks costs more than a portion's tables."""
        episode_list, known = self._catalogue.episode_list, self._schema.columns
        key = digest(texts, Stamps.of(self.storage, [*text_files(texts), *episode_list.tables]).values)
        if self._sources[0] != key:
            self._sources = key, [TextSource.open(episode_list, one, is_index=one in known) for one in texts]
        return self._sources[1]

    def _index(self, episode: int) -> int:
        return int(np.searchsorted(self._catalogue.ids, episode))

    def _file(self, episode: int, camera: str | None = None) -> File:
        return self.storage.file(self._catalogue.file_name(self._index(episode), camera))
