"""RLDS behind the format protocol."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from cotrain.cache import Arrays, cached, digest, from_array, shared_cache, to_array
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import (
    Columns,
    Format,
    Listing,
    Schema,
    Settings,
    Table,
    is_evaluation_split,
    recording_key,
    whole_recordings,
)
from cotrain.formats.rlds import values
from cotrain.formats.rlds.features import FEATURES, episode_fields, read_features, schema_of, varying
from cotrain.formats.rlds.metadata import INFO, RldsOptions, published, read_splits
from cotrain.formats.rlds.records import Malformed
from cotrain.formats.rlds.shard import RecordPictures, Shard
from cotrain.formats.rlds.values import Feature, Record
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.base import LfsPointer, Stamps, Storage
from cotrain.video.frames import Footage

Result = TypeVar("Result")

_SHARDS_AT_ONCE = 8


class Rlds(Format):
    marker = FEATURES
    options_type = RldsOptions

    def __init__(self, storage: Storage, settings: Settings) -> None:
        super().__init__(storage, settings)
        self._options: RldsOptions = settings.options
        if storage.location.rstrip("/").rpartition("/")[2].startswith("incomplete."):
            raise CotrainError(
                "this is the folder of a build that was never finished.",
                "Run `tfds build` to its end, and give the folder that is named for the version.",
                file=storage.location,
            )
        self._splits = read_splits(storage.file(INFO), self._options.split)
        self._refuse_other_shards()
        self._features, self._unread = read_features(storage.file(FEATURES))
        keys = [key for feature in self._features.values() for key in feature.keys]
        self._verifies = self._options.index_pictures if self._options.verify is None else self._options.verify
        self._shards = [
            Shard(storage.file(name), episodes, keys, verifies=self._verifies)
            for name, episodes in self._splits.shards.items()
        ]
        self._firsts = [shard.episodes.start for shard in self._shards]

    def episodes(self) -> Listing:
        count = self._shards[-1].episodes.stop
        barred = dict.fromkeys(range(count), np.zeros(1, np.int64)) if self._options.skip_first_step else {}
        return Listing(np.arange(count), barred_starts=barred, barred_by="`skip_first_step`")

    def schema(self, episodes: np.ndarray) -> Schema:
        known = published(self._splits.dataset)
        rate = known.fps
        hint = f" (the public dataset of this name is said to have {rate:g} steps a second)" if rate else ""
        fps = self.frame_rate(why=f"RLDS stores no frame rate{hint}")
        try:
            schema = self._schema = schema_of(self._features, fps, self._options.widths)
            self._counter, self._bgr = _counter(self._features.values()), _swapped(schema, self._options.bgr)
        except CotrainError as error:
            raise error.within(self.location, file=self.location) from None
        if self._options.bgr is None and (suspects := [name for name in known.bgr if name in schema.cameras]):
            raise CotrainError(
                f"in the public dataset of this name, {listing(suspects)} has red and blue swapped, but some copies "
                "are mended.",
                "Look at `cotrain preview` with `options: {bgr: false}`. Keep that if the colours are right, and else "
                f"set `bgr: [{listing(suspects)}]`.",
                file=self.location,
            )
        is_filler = {0: known.first_action_is_filler, -1: "is_last" in self._features}
        evaluation = {name: (numbers,) for name, numbers in self._splits.used.items() if name != "train"}
        is_unasked = not self._options.split and all(map(is_evaluation_split, evaluation))
        return replace(
            schema,
            robot_type=self._splits.dataset,  # the folder is named for a version, which other datasets have too
            evaluation_splits=evaluation if "train" in self._splits.used or is_unasked else {},
            bgr_cameras=frozenset(key for key in self._bgr if self._features[key].encoding != "image"),
            filler_actions=tuple(row for row, holds in is_filler.items() if holds),
            notes=tuple(self._notes(episodes)),
        )

    def table(self, episode: int, columns: Sequence[str], texts: Sequence[str]) -> Table:
        shard, keys = self._shard(episode), self._keys([self._counter.name, *columns, *texts])
        with shard.blamed(episode):
            return self._table(shard.read(keys, shard.extents(episode, keys)), columns, texts)

    def footage(self, episode: int, camera: str) -> Footage:
        shard, feature = self._shard(episode), self._features[camera]
        with shard.blamed(episode):
            if self._options.index_pictures:
                extent, edges = shard.pictures(episode, feature)
            else:
                [extent], edges = shard.extents(episode, feature.keys), np.zeros(0, np.uint32)
        return RecordPictures(shard.file, episode, feature, extent, edges.tobytes(), camera in self._bgr)

    def tables(
        self, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        # Numbers and texts are cached apart, so that the statistics find the numbers that indexing read.
        groups = [self._keys([self._counter.name, *columns]), *([self._keys(texts)] if texts else [])]
        return self._scan(episodes, groups, lambda record: self._table(record, columns, texts))

    def rows(self, episode: int, columns: Sequence[str], rows: range, first_row: int) -> Columns:
        """Of a large column of floats, only these rows are read. The other columns are read whole."""
        shard, keys = self._shard(episode), self._keys([self._counter.name, *columns])
        with shard.blamed(episode):
            extents = dict(zip(keys, shard.extents(episode, keys), strict=True))
            own = {name: extents[self._features[name].keys[0]] for name in columns if name != self._counter.name}
            large = [name for name, one in own.items() if values.is_large_and_even(self._features[name], one)]
            small = self._keys(name for name in (self._counter.name, *columns) if name not in large)
            record = shard.read(small, [extents[key] for key in small])
            if rows.stop > (steps := values.step_count(self._counter, record)):
                raise Malformed(f"it has only {steps} step(s)")
            found = self._numbers(record, [name for name in columns if name not in large], steps, rows)
            for name in large:
                feature = self._features[name]
                part = shard.read(feature.keys, [values.extent_of_rows(feature, own[name], steps, rows)])
                found |= self._numbers(part, [name], len(rows), range(len(rows)))
            return found

    def files(self, episodes: np.ndarray) -> Iterable[str]:
        return [INFO, FEATURES, *(shard.file.name for shard, _ in self._by_shard(episodes))]

    def fetch(self, episodes: np.ndarray, cameras: Sequence[str]) -> None:
        """It also locates the cameras' pictures, so that no window has to."""
        self.storage.fetch(self.files(episodes))

        def locate(shard: Shard) -> None:
            with suppress(DataFault):  # indexing the tables meets it again
                for camera in cameras:
                    shard.locate(self._features[camera])

        def locate_all() -> Arrays:
            shards = [shard for shard, _ in self._by_shard(episodes)]
            located = map_ahead(locate, shards, _SHARDS_AT_ONCE)
            return {
                "shards": np.array(len(list(tracked(located, f"Finding pictures in {self.location}", len(shards)))))
            }

        if cameras and self._options.index_pictures:
            shared = shared_cache.get()  # one that is new to this machine has yet to be given each shard's part
            cached("rlds-located", digest(self._digest(episodes, cameras), shared and shared.location), locate_all)

    def table_name(self, episode: int) -> str:
        return self._shard(episode).file.name

    def episode_field_names(self) -> list[str]:
        return episode_fields(self._features)

    def extents(self, episodes: np.ndarray) -> np.ndarray:
        keys = [
            recording_key(str(shard.file)) + np.array(numbers) - shard.episodes.start
            for shard, numbers in self._by_shard(episodes)
        ]
        return whole_recordings(np.concatenate(keys))

    def episode_fields(self, names: Sequence[str]) -> dict[str, list]:
        return self.fields_of(np.arange(self._shards[-1].episodes.stop), names)

    def fields_of(self, episodes: np.ndarray, names: Sequence[str]) -> dict[str, list]:
        if unknown := [name for name in names if name not in self.episode_field_names()]:
            advice = f"Name one of: {listing(self.episode_field_names())}."
            raise CotrainError(f"has no field {listing(unknown)}.", advice, file=self.storage.file(FEATURES))
        features = [self._features[name] for name in names]

        def read() -> Arrays:
            found: dict[str, list] = {name: [] for name in names}
            scan = self._scan(
                episodes, [self._keys(names)], lambda record: [values.scalar(x, record) for x in features]
            )
            for _, own in tracked(scan, f"Reading the episodes' fields in {self.location}", len(episodes)):
                if isinstance(own, LfsPointer):
                    raise own
                for at, name in enumerate(names):
                    found[name].append(None if isinstance(own, DataFault) else own[at])
            return {"fields": to_array(found)}

        return (
            from_array(cached("rlds-fields", digest(self._digest(episodes, names), episodes), read)["fields"])
            if names
            else {}
        )

    def _refuse_other_shards(self) -> None:
        """Where none of the listed shards is there but others are, which holds which episodes is not known."""
        if any(map(self.storage.has, self._splits.shards)):
            return
        first = next(iter(self._splits.shards))
        stem = re.sub(r"\d+-of-\d+$", "", first)
        if others := [name for name in self.storage.names() if name.startswith(stem)]:
            raise CotrainError(
                f"it lists shards such as {first}, and the folder has {listing(others, 4)}.",
                "If those are the listed ones, in order, rename them so. Otherwise build or download it again.",
                file=self.storage.file(INFO),
            )

    def _scan(
        self, episodes: np.ndarray, groups: Sequence[Sequence[str]], use: Callable[[Record], Result]
    ) -> Iterator[tuple[int, Result | DataFault]]:
        """`use` of each episode's values for some groups of keys. Shards are read side by side."""

        def readers(job: tuple[Shard, list[int]]) -> list[Callable[[int], Record]] | DataFault:
            try:
                return [job[0].reader(keys, len(job[1])) for keys in groups]
            except DataFault as fault:
                return fault

        def result(shard: Shard, episode: int, ready: list[Callable[[int], Record]]) -> Result | DataFault:
            try:
                with shard.blamed(episode):
                    return use({key: stored for read in ready for key, stored in read(episode).items()})
            except DataFault as fault:
                return fault

        jobs = self._by_shard(episodes)
        for ready, (shard, numbers) in zip(map_ahead(readers, jobs, _SHARDS_AT_ONCE), jobs, strict=True):
            for episode in numbers:
                yield episode, ready.about() if isinstance(ready, DataFault) else result(shard, episode, ready)

    def _table(self, record: Record, columns: Sequence[str], texts: Sequence[str]) -> Table:
        steps = values.step_count(self._counter, record)
        read = {name: values.texts(self._features[name], record, steps) for name in texts}
        return Table(steps, self._numbers(record, columns, steps, range(steps)), read)

    def _numbers(self, record: Record, columns: Sequence[str], steps: int, rows: range) -> Columns:
        known = self._schema.columns
        return {name: values.numbers(self._features[name], record, steps, known[name].width, rows) for name in columns}

    def _keys(self, names: Iterable[str]) -> list[str]:
        return sorted({key for name in names for key in self._features[name].keys})

    def _shard(self, episode: int) -> Shard:
        return self._shards[bisect_right(self._firsts, episode) - 1]

    def _by_shard(self, episodes: np.ndarray) -> list[tuple[Shard, list[int]]]:
        episodes = np.sort(episodes)
        groups = np.split(episodes, np.searchsorted(episodes, self._firsts[1:]))
        return [(shard, group.tolist()) for shard, group in zip(self._shards, groups, strict=True) if len(group)]

    def _digest(self, episodes: np.ndarray, names: Sequence[str]) -> str:
        return digest(
            self.version,
            self.location,
            Stamps.of(self.storage, self.files(episodes)).values,
            self._verifies,
            names,
        )

    def _notes(self, episodes: np.ndarray) -> Iterator[str]:
        if (unused := self._splits.unused) and not self._options.split:
            counts = listing(f"{name} ({count:,} episodes)" for name, count in unused.items())
            yield f"It uses the split {listing(self._splits.used)}. `options: {{split: ...}}` can also name: {counts}."
        absent = [shard for shard, _ in self._by_shard(episodes) if not self.storage.has(shard.file.name)]
        if absent:
            yield (
                f"{len(absent)} shard(s) are missing, the first being {absent[0].file.name}. Download them, or add "
                f"{json.dumps(_spans([shard.episodes for shard in absent]))} to `exclude_episodes`."
            )
        if left_out := [name for name in varying(self._features) if name not in self._options.widths]:
            yield f"The size of {listing(left_out)} varies. To use one as a column, set `options: {{widths: ...}}`."
        if self._unread:
            yield f"These features are of kinds that are not read: {listing(self._unread)}."


def _counter(features: Iterable[Feature]) -> Feature:
    """The feature whose values count an episode's steps: `is_first`, or else the smallest."""
    fit = [one for one in features if one.is_per_step and not one.sequences]
    return min(fit, key=lambda one: (one.name != "is_first", one.encoding != "none", one.size or np.inf))


def _swapped(schema: Schema, bgr: Sequence[str] | bool | None) -> set[str]:
    """The keys of the cameras that `bgr` means."""
    if not isinstance(bgr, Sequence):
        return set(schema.cameras.values()) if bgr else set()
    keys: Mapping[str, str] = {**{key: key for key in schema.cameras.values()}, **schema.cameras}
    if unknown := [name for name in bgr if name not in keys]:
        raise CotrainError(f"`bgr` names {listing(unknown)}.", f"Name some of its cameras: {listing(schema.cameras)}.")
    return {keys[name] for name in bgr}


def _spans(ranges: Sequence[range]) -> list[str]:
    """Rising ranges as a recipe spells them, with neighbours joined."""
    joined: list[range] = []
    for one in ranges:
        joined.append(range(joined.pop().start, one.stop) if joined and joined[-1].stop == one.start else one)
    return [f"{one.start}:{one.stop}" for one in joined]
