"""HDF5 behind the format protocol."""

import posixpath
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from cotrain.arrays import evenly
from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import (
    Columns,
    Format,
    Listing,
    NeedsOptions,
    Schema,
    Settings,
    Table,
    is_evaluation_split,
    recording_key,
    whole_recordings,
)
from cotrain.formats.hdf5.episodes import PROBES, SUFFIXES, EpisodeGroup, in_parallel, read_catalogue, top_folders
from cotrain.formats.hdf5.footage import Pictures, holds_pixels
from cotrain.formats.hdf5.options import CUSTOM, Layout, filled
from cotrain.formats.hdf5.sandbox import OpenFile, with_file
from cotrain.formats.hdf5.schema import Probe, camera_keys, declared_parts, probe, unusable_cameras, usual_columns
from cotrain.formats.hdf5.tables import Recording, read_columns, read_recording, read_wordings, side_files, stored_rows
from cotrain.formats.names import named_only, why_not_colour
from cotrain.progress import tracked
from cotrain.storage.base import RESTORE, Stamps, Storage
from cotrain.video.decode import Video
from cotrain.video.frames import Footage

_MASK, _SUCCESS = "mask.", "success"
_RECORDING = re.compile(r"((?:.*/)?(?:traj|trajectory|episode|ep|demo|trial|rollout|take)_?)\d+/", re.IGNORECASE)


class Hdf5(Format):
    suffixes = SUFFIXES
    options_type = Layout
    fetches_at_once = 3  # each has a process for h5py

    def __init__(self, storage: Storage, settings: Settings) -> None:
        super().__init__(storage, settings)
        try:
            import_module("h5py")
        except ImportError as error:
            raise CotrainError(
                f"reading HDF5 needs h5py ({error}).", "Run `pip install 'cotrain[hdf5]'`.", file=self.location
            ) from None
        self._options: Layout = settings.options or Layout()
        self._catalogue = read_catalogue(storage, settings.file, self._options, self.location)
        self._layout = self._catalogue.layout

    @classmethod
    def recognises(cls, storage: Storage) -> bool:
        return super().recognises(storage) or any(map(storage.has, top_folders()))

    def episodes(self) -> Listing:
        return Listing(self._catalogue.numbers)

    def schema(self, episodes: np.ndarray) -> Schema:
        layout = self._layout
        probes = probe([self._catalogue[number] for number in episodes[evenly(len(episodes), PROBES)]], self.location)
        self._length_from = Counter(one.length_from for one in probes).most_common(1)[0][0]
        self._recording = Counter(one.recording for one in probes).most_common(1)[0][0]
        columns = usual_columns(probes)
        self._widths = {name: column.width for name, column in columns.items()}
        self._texts = {
            f"{name}_{index + 1}" if index else name: (name, index)
            for name in layout.texts
            for index in range(max(one.wordings[name] for one in probes))
        }
        unusable = unusable_cameras(probes)
        cameras = camera_keys(probes, unusable)
        self._camera_names = {key: name for one in probes for key, name in one.cameras.items()}
        self._check_cameras(probes, unusable)
        state, action = (declared_parts(parts, probes, columns) for parts in (layout.state, layout.action))
        if self._recording.holds_deltas is not None and not self._options.action:
            action = {name: replace(part, absolute=not self._recording.holds_deltas) for name, part in action.items()}
        self._check_final_observation(probes[0])
        self._check_options(probes[0], state=state, action=action, columns=columns, videos=cameras, texts=self._texts)
        self._check_commands(probes, action)
        for one in probes:
            if cause := self._unlike_the_rest(one.recording):
                raise CotrainError(cause, "Make each kind a dataset of its own.", file=one.episode.file)
        arrays = {name: array for one in probes for name, array in one.arrays.items()}
        raw = frozenset(key for key in cameras.values() if key in arrays and len(arrays[key].shape) == 4)
        return Schema(
            fps=self.frame_rate(self._recording.fps, f"its files store no frame rate{layout.fps_hint}"),
            robot_type=layout.robot_type,
            columns=columns,
            cameras=cameras,
            unusable_cameras=unusable,
            state_parts=state,
            action_parts=action,
            texts={name: name for name in self._texts},
            parts_file="HDF5 layout",
            named_only_cameras=named_only(
                {key: why_not_colour(name) or _why_not_colour(key) for name, key in cameras.items()}
            ),
            evaluation_splits=self._evaluation_splits(),
            notes=tuple(
                self._notes(probes[0], has_encoded=any(key in arrays and key not in raw for key in cameras.values()))
            ),
            bottom_up_cameras=frozenset(cameras.values() if self._recording.is_bottom_up else ()),
            bgr_cameras=raw if layout.raw_colours == "bgr" else frozenset(),
        )

    def table(self, episode: int, columns: Sequence[str], texts: Sequence[str]) -> Table:
        found = self._catalogue[episode]
        return with_file(found.file, partial(self._table, found, columns, texts))

    def footage(self, episode: int, camera: str) -> Footage:
        found, layout = self._catalogue[episode], self._layout
        if camera not in layout.videos:
            colours = layout.opencv_colours and filled(layout.opencv_colours, {"camera": self._camera_names[camera]})
            return Pictures(
                found.file,
                found.inside(camera),
                raw_is_bgr=layout.raw_colours == "bgr",
                encoded_is_bgr=layout.encoded_colours == "bgr",
                opencv_colours=colours and found.inside(colours),
                rgb_marker=(layout.rgb_marker or "").encode(),
                raw_sizes=layout.raw_sizes,
                spare_rows=layout.spare_rows + layout.final_observation,
            )
        if (video := found.beside(layout.videos[camera], camera=camera)) is None:
            cause = f"its path is not like {listing(layout.path)}, so its videos cannot be found."
            raise DataFault(cause, RESTORE, file=found.file)
        return Video(self.storage.file(video))

    def tables(
        self, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        def one(episode: int) -> tuple[int, Table | DataFault]:
            try:
                return episode, self.table(episode, columns, texts)
            except DataFault as fault:
                return episode, fault

        return in_parallel(one, episodes.tolist())

    def rows(self, episode: int, columns: Sequence[str], rows: range, first_row: int) -> Columns:
        found, widths = self._catalogue[episode], {name: self._widths[name] for name in columns}
        return with_file(
            found.file,
            lambda opened: read_columns(opened, found, widths, stored_rows(opened, found, self._length_from), rows),
        )

    def files(self, episodes: np.ndarray) -> Iterable[str]:
        sources = [source for listed in self._layout.texts.values() for source in listed if source.file]
        found = map(self._catalogue.__getitem__, episodes.tolist())
        return dict.fromkeys(name for one in found for name in (one.file.name, *side_files(one, sources)))

    def table_name(self, episode: int) -> str:
        return self._catalogue[episode].file.name

    def episode_names(self, episodes: np.ndarray) -> list[str]:
        found = map(self._catalogue.__getitem__, episodes.tolist())
        return [f"{episode.file.name}#{episode.group}".removesuffix("#") for episode in found]

    def episode_field_names(self) -> list[str]:
        numbers = self._catalogue.numbers
        names = [_MASK + name for name in self._catalogue.masks]
        for number in numbers[evenly(len(numbers), PROBES)]:
            names += [*(found := self._catalogue[number]).parts, *_ask_if_readable(found, "attribute_names")]
        names += [_SUCCESS] if self._layout.success else []
        return list(dict.fromkeys(names))

    def extents(self, episodes: np.ndarray) -> np.ndarray:
        found = map(self._catalogue.__getitem__, episodes.tolist())
        return whole_recordings(np.array([recording_key(str(episode.file), episode.group) for episode in found]))

    def episode_fields(self, names: Sequence[str]) -> dict[str, list]:
        return self.fields_of(self._catalogue.numbers, names)

    def fields_of(self, numbers: np.ndarray, names: Sequence[str]) -> dict[str, list]:
        catalogue = self._catalogue
        episodes = [catalogue[number] for number in numbers]
        parts = [episode.parts for episode in episodes]
        fields: dict[str, list] = {}
        for name in names:
            if name.startswith(_MASK) and (mask := name.removeprefix(_MASK)) in catalogue.masks:
                fields[name] = np.isin(numbers, catalogue.masks[mask]).tolist()
            elif any(name in one for one in parts):
                fields[name] = [one.get(name) for one in parts]
        attributes = [name for name in names if name not in fields]
        return fields | (self._attributes(episodes, attributes) if attributes else {})

    def _attributes(self, episodes: Sequence[EpisodeGroup], names: list[str]) -> dict[str, list]:
        def compute() -> Arrays:
            read = in_parallel(partial(_fields, names), episodes)
            found = list(tracked(read, f"Reading the attributes of {self.location}", len(episodes)))
            return {"values": to_array({name: [one.get(name) for one in found] for name in names})}

        stamps = Stamps.of(self.storage, dict.fromkeys(episode.file.name for episode in episodes))
        key = digest(
            self.location, stamps.values, [(one.file.name, one.group) for one in episodes], names, self._layout.success
        )
        return from_array(cached("hdf5-attributes", key, compute)["values"])

    def _table(self, episode: EpisodeGroup, columns: Sequence[str], texts: Sequence[str], opened: OpenFile) -> Table:
        opened.ask("links", episode.group)  # which refuses those to other files
        if cause := self._unlike_the_rest(read_recording(opened, episode)):
            raise DataFault(cause, "Leave it out with `exclude_episodes`.", file=episode.file)
        stored = stored_rows(opened, episode, self._length_from)
        if (length := stored - self._layout.spare_rows) <= 0:
            return Table(0)
        numbers = read_columns(opened, episode, {name: self._widths[name] for name in columns}, stored, range(length))
        wanted = {source: self._texts[source] for source in texts}
        wordings = {
            name: dict(enumerate(read_wordings(opened, episode, self._layout.texts[name], length)))
            for name in {name for name, _ in wanted.values()}
        }
        absent = np.full(length, None, object)
        return Table(length, numbers, {one: wordings[name].get(at, absent) for one, (name, at) in wanted.items()})

    def _unlike_the_rest(self, recording: Recording) -> str | None:
        if recording.is_bottom_up != self._recording.is_bottom_up:
            return "its pictures are stored the other way up from those of other episodes."
        if {recording.holds_deltas, self._recording.holds_deltas} == {True, False}:
            return "its actions are deltas where those of other episodes are poses, or the reverse."
        if not self.settings.fps and len({recording.fps, self._recording.fps} - {None}) > 1:
            return f"it was recorded at {recording.fps:g} fps, and other episodes at {self._recording.fps:g}."
        return None

    def _check_cameras(self, probes: Sequence[Probe], unusable: Mapping[str, str]) -> None:
        layout, blind = self._layout, [one for one in probes if not one.cameras]
        if len(blind) == len(probes):
            sought = listing([*layout.cameras, *list(layout.videos.values())[:1]] or ["any array"])
            is_rendered = any(holds_pixels(array.shape, array.kind) for array in blind[0].arrays.values())
            hint = "" if is_rendered else layout.cameras_hint
            raise CotrainError(
                f"no pictures were found in {sought}. Its arrays: {listing(blind[0].arrays, 20)}.",
                hint or "Say where they are with `options.cameras` or `options.videos`.",
                file=blind[0].episode.file,
            )
        recordings = {found[0]: found[1] for key in self._camera_names if (found := _RECORDING.match(key))}
        if len(recordings) > 1 and not (layout.episodes or layout.cameras):
            template = f"{min(recordings.values())}{{episode}}"
            raise NeedsOptions(
                f"its groups {listing(recordings, 3)} seem to be recordings, and not the cameras of one.",
                f'Set `options: {{episodes: "{template}"}}`, or list `options.cameras`.',
                file=probes[0].episode.file,
            ).about(options={"episodes": template})
        if all(key in unusable for key in self._camera_names):
            seeing = next(one for one in probes if one.cameras)
            key = next(iter(seeing.cameras))
            alone = f"To use the pictures without the numbers, set `options: {{length_from: {key}}}`."
            advice = alone if seeing.arrays[key].head != b"" else "Record or render the pictures again."
            raise CotrainError(f"no camera can be used. {key}: {unusable[key]}.", advice, file=seeing.episode.file)
        if blind and layout.episodes and not layout.videos:
            raise CotrainError(
                f"{blind[0].episode.group!r} has no pictures, although other episodes have.",
                "Give as `path` the file that has them, or choose files with `options.files`.",
                file=blind[0].episode.file,
            )

    def _check_final_observation(self, example: Probe) -> None:
        """Actions with one row fewer than the pictures would be no column, and so be lost."""
        if self._layout.family != CUSTOM or self._options.length_from or self._options.action:
            return
        for name, array in example.arrays.items():
            if re.fullmatch(r"(.*/)?actions?", name) and array.shape[0] == example.length - 1 > 0:
                raise NeedsOptions(
                    f"{name!r} has one row fewer than {example.length_from!r}.",
                    "If the last observation follows the last action, set "
                    f"`options: {{length_from: {name}, final_observation: true}}`.",
                    file=example.episode.file,
                ).about(options={"length_from": name, "final_observation": True})

    def _check_commands(self, probes: Sequence[Probe], action: Container[str]) -> None:
        """An action that only a few episodes have would be dropped from them."""
        for name, choices in self._layout.action.items():
            having = [one for one in probes if any(part.column in one.columns for part in choices)]
            if name not in action and having and 2 * len(having) < len(probes):
                raise CotrainError(
                    f"it has the action {name!r}, which most other episodes lack.",
                    "Make each kind a dataset of its own, or list the parts to use in `options.action`.",
                    file=having[0].episode.file,
                )

    def _check_options(self, example: Probe, **found: Mapping[str, object]) -> None:
        """A family lists all that its files may hold, but what a recipe names must be there."""
        for key, present in found.items():
            if absent := [name for name in getattr(self._options, key) if name not in present]:
                raise CotrainError(
                    f"`options.{key}` has {listing(absent)}, which was not found. The arrays with a row for each "
                    f"step: {listing(example.columns)}.",
                    _uneven(example, self._options) or "Fix or remove it.",
                    file=example.episode.file,
                )

    def _evaluation_splits(self) -> dict[str, tuple[range, ...]]:
        splits = {name: list(numbers) for name, numbers in self._catalogue.masks.items()}
        for number in self._catalogue.numbers.tolist() if any("{split}" in one for one in self._layout.path) else ():
            splits.setdefault(self._catalogue[number].parts.get("split", ""), []).append(number)
        return {
            name: tuple(range(number, number + 1) for number in numbers)
            for name, numbers in splits.items()
            if is_evaluation_split(name)
        }

    def _notes(self, example: Probe, *, has_encoded: bool) -> Iterator[str]:
        layout, fps, stored = self._layout, self.settings.fps, self._recording.fps
        is_assumed = "encoded_colours" not in self._options.model_fields_set and not layout.opencv_colours
        if has_encoded and is_assumed and layout.encoded_colours == "bgr" and not layout.rgb_marker:
            yield (
                f"Red and blue are swapped back, as the recorder of the family {layout.family} exchanges them. "
                "If `cotrain preview` shows wrong colours, set `options: {encoded_colours: rgb}`."
            )
        if layout.family == CUSTOM and not self._options.model_fields_set:
            yield (
                "Its HDF5 files are of no known family, so each is taken for one episode, with upright RGB pictures. "
                "Look at `cotrain preview`, and describe what differs in `options`."
            )
        if uneven := _uneven(example, layout):
            yield f"A part of the state or the action is left out. {uneven}"
        if fps and stored and fps != stored:
            yield f"The recipe's `fps` of {fps:g} is used, although its files were recorded at {stored:g}."
        for name, sources in layout.texts.items():
            sought = side_files(example.episode, sources)
            if sought and not any(map(self.storage.has, sought)):
                yield f"{posixpath.basename(sought[0])} was not found, so {name!r} is not read from it."


def _why_not_colour(key: str) -> str | None:
    """By the groups above an array, unless its own name says that it is colour."""
    return None if re.search("rgb|colou?r", posixpath.basename(key), re.IGNORECASE) else why_not_colour(key)


def _uneven(example: Probe, layout: Layout) -> str | None:
    """What to say if a declared array is there, with another number of rows than the episode."""
    declared = [part.column for parts in (*layout.state.values(), *layout.action.values()) for part in parts]
    stored = example.arrays[example.length_from].shape[0]
    uneven = [
        f"{name} has {rows} rows"
        for name, array in example.arrays.items()
        if name in declared and name not in example.columns and array.kind == "number"
        if (rows := array.shape[0]) > 1 and rows != stored
    ]
    if not uneven:
        return None
    return (
        f"{listing(uneven, 3)}, and {example.length_from} has {stored}. If the "
        "observations go on for one row after the last action, set `options.length_from` to the action's array, with "
        "`options.final_observation: true`."
    )


def _fields(names: list[str], episode: EpisodeGroup) -> dict[str, Any]:
    """Its attributes, and whether it succeeded. An episode that cannot be read has none."""
    found = _ask_if_readable(episode, "attributes", names)
    if isinstance(found.get(_SUCCESS), list):  # one for each step
        found[_SUCCESS] = found[_SUCCESS][-1:]
    if episode.layout.success and _SUCCESS in names:
        with suppress(DataFault):
            array = episode.inside(episode.layout.success)
            last = with_file(episode.file, lambda opened: opened.ask("values", array, slice(-1, None)))
            return found | ({_SUCCESS: bool(np.all(last))} if isinstance(last, np.ndarray) else {})
    return found


def _ask_if_readable(episode: EpisodeGroup, question: str, *arguments: object) -> Any:
    """An episode that cannot be read has no attributes."""
    try:
        return with_file(episode.file, lambda opened: opened.ask(question, episode.group, *arguments))
    except DataFault:
        return {}
