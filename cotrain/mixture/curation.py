"""Choose among a dataset's starts by `keep_ranges`, `where_rows` and `skip_idle`, and weigh them by `balance`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from cotrain.cache import Arrays, cached, digest
from cotrain.errors import CotrainError, DataFault, listing, nearest
from cotrain.formats.base import Format
from cotrain.formats.reader import Reader
from cotrain.mixture.entries import ResolvedEntry
from cotrain.mixture.select import Removal
from cotrain.progress import tracked
from cotrain.recipe.conditions import Condition, meets, rows_meeting
from cotrain.recipe.embodiment import Piece, Robot, gather
from cotrain.recipe.mixture import Balance, KeepRanges, SkipIdle
from cotrain.recipe.section import explain
from cotrain.sampling.windows import WindowIndex, WindowShape
from cotrain.storage.addresses import named_file
from cotrain.storage.text_files import read_json
from cotrain.text.instructions import usable_instructions, wording_key

Barred = Mapping[int, np.ndarray]  # by episode, as the index counts them: int64 rows at which no window starts

# DROID's key is "FOLDER/recordings/MP4--FOLDER/trajectory.h5". Its copies differ in what comes before the lab's name.
_DROID_EPISODE = re.compile(r"[^/]+/(success|failure)/[^/]+/[^/]+(?=(/trajectory\.h5)?$)")


def curated(reader: Reader, entry: ResolvedEntry, robot: Robot, shape: WindowShape) -> tuple[Reader, list[Removal]]:
    """With the starts barred that the entry's keys rule out."""
    rules: dict[str, Barred] = {}
    if entry.keep_ranges is not None:
        rules["`keep_ranges`"] = _outside_ranges(reader, entry.keep_ranges, entry.files.retry_seconds)
    for name, condition in entry.where_rows.items():
        rules[f"`where_rows.{name}`"] = _failing_rows(reader, name, condition)
    if entry.skip_idle:
        rows = max(1, round((entry.skip_idle.steps or shape.window.block_steps) * shape.rows_per_step))
        rules["`skip_idle`"] = idle_starts(reader, robot, entry.skip_idle, rows)
    removals, every = [], np.ones(len(reader.index.ids), bool)
    for key, rule in rules.items():
        index, barred = reader.index, dict(reader.index.barred_starts)
        for episode, starts in rule.items():
            barred[episode] = np.union1d(barred[episode], starts) if episode in barred else starts
        thinned = replace(index, barred_starts=barred)
        before, after = (WindowIndex.of(one, every, shape).count for one in (index, thinned))
        removals.append(Removal(key, before - after, before, "windows"))
        barred_by = f"{reader.barred_by} with {key}" if index.barred_starts else key
        reader = replace(reader, index=thinned, barred_by=barred_by)
    return reader, removals


def _packed(barred: Barred) -> Arrays:
    counts = np.array([len(starts) for starts in barred.values()], np.int64)
    starts = np.concatenate([np.empty(0, np.int64), *barred.values()])
    return {"episodes": np.array(list(barred), np.int64), "counts": counts, "starts": starts}


def _unpacked(stored: Arrays) -> Barred:
    by_episode = zip(stored["episodes"].tolist(), np.split(stored["starts"], stored["counts"].cumsum()), strict=False)
    return {episode: starts for episode, starts in by_episode if len(starts)}


def _outside_ranges(reader: Reader, given: KeepRanges | str, retry_seconds: float) -> Barred:
    """An episode that is not listed keeps no row."""
    index, origin = reader.index, given if isinstance(given, str) else "keep_ranges"
    file = named_file(given, retry_seconds) if isinstance(given, str) else None

    def compute() -> Arrays:
        try:
            listed = TypeAdapter(KeepRanges).validate_python(read_json(file, unique_keys=True) if file else given)
        except ValidationError as error:
            raise CotrainError(explain(error, 1), "Write {EPISODE: [[start, stop], ...]}.", file=origin) from None
        ranges, barred = _by_number(listed, reader.format, index.ids, origin), {}
        for episode in np.flatnonzero(index.lengths * index.is_readable).tolist():
            number = int(index.ids[episode])
            recorded = reader.format.recorded_rows(number, int(index.lengths[episode]))
            is_kept = np.zeros(recorded.own, bool)
            for start, stop in ranges.get(number, ()):
                if start > stop or start >= recorded.own:
                    cause = f"[{start}, {stop}] is no range of the {recorded.own} rows of episode {number}."
                    raise CotrainError(cause, "Count each episode's rows from 0.", file=origin)
                is_kept[start:stop] = True
            barred[episode] = np.flatnonzero(~is_kept[recorded.shown])
        return _packed(barred)

    return _unpacked(cached("ranges", digest(index.files_digest, given, file and file.info()), compute))


def _by_number(ranges: Mapping[Any, Any], format_: Format, in_use: np.ndarray, origin: str) -> dict[int, Any]:
    by_label = {str(key): value for key, value in ranges.items()}
    if by_label and all(label.endswith("/trajectory.h5") for label in by_label):
        return _by_droid_path(by_label, format_, in_use, origin)
    numbers = np.asarray(format_.episodes().numbers, np.int64)
    names = format_.episode_names(numbers) or []
    known = dict(zip([*map(str, numbers), *names], 2 * numbers.tolist(), strict=False))
    if unknown := [label for label in by_label if label not in known]:
        cause = f"it has the episode(s) {listing(unknown, 5)}, which {format_.location} lacks."
        raise CotrainError(cause, f"Its episodes: {listing(names or numbers, 4)}.", file=origin)
    return {known[label]: value for label, value in by_label.items()}


def _by_droid_path(ranges: Mapping[str, Any], format_: Format, in_use: np.ndarray, origin: str) -> dict[int, Any]:
    """The published file covers all of DROID, so a part of it is not blamed for what it lacks."""

    def recording(path: object) -> str:
        match = _DROID_EPISODE.search(str(path))
        return match[0] if match else str(path).rpartition("--")[2]

    by_recording = {recording(path): value for path, value in ranges.items()}
    fields = [name for name in format_.episode_field_names() if name.endswith(("file_path", "episode_id"))]
    for paths in format_.fields_of(in_use, fields).values():
        recordings = dict(zip(in_use.tolist(), map(recording, paths), strict=True))
        if found := {number: by_recording[path] for number, path in recordings.items() if path in by_recording}:
            return found
    cause = f"its keys are DROID's paths, and no `file_path` or `episode_id` of {format_.location} is among them."
    raise CotrainError(cause, "Key it by the episodes' numbers.", file=origin)


def _failing_rows(reader: Reader, name: str, condition: Condition) -> Barred:
    schema, episodes = reader.schema, np.flatnonzero(reader.index.lengths * reader.index.is_readable)
    is_text = name in schema.texts and (name not in schema.columns or bool(condition.contains or condition.lacks))
    if not is_text and name not in schema.columns:
        known = [*schema.columns, *schema.texts]
        advice = f"Did you mean {nearest(name, known)!r}? It has: {listing(dict.fromkeys(known))}."
        raise CotrainError(f"`where_rows` names {name!r}, which is none of its columns.", advice)
    columns, texts = ([], [schema.texts[name]]) if is_text else ([name], [])

    def compute() -> Arrays:
        barred = {}
        tables = reader.annotated_tables(reader.index.ids[episodes], columns, texts)
        for number, table in tracked(tables, f"Testing {name}", len(episodes)):
            if isinstance(table, DataFault):
                raise CotrainError(table.cause, f"`where_rows` needs {name!r} of every episode. {table.advice}")
            if is_text:
                verdicts = {text: meets(name, condition, text) for text in set(table.texts[texts[0]])}
                is_kept = np.array([verdicts[text] for text in table.texts[texts[0]]])
            else:
                is_kept = rows_meeting(name, condition, np.asarray(table.numbers[name], np.float64))
            barred[int(reader.index.ids.searchsorted(number))] = np.flatnonzero(~is_kept)
        return _packed(barred)

    return _unpacked(cached("rows", digest(reader.index.files_digest, name, condition.model_dump()), compute))


def balance_groups(reader: Reader, rule: Balance) -> np.ndarray:
    """int64 [S]: a number for each span, which those of one task, or of one value of a field, share."""
    index, fields = reader.index, reader.format.episode_field_names()
    if rule.by in fields:
        labels = [str(value) for value in reader.format.fields_of(index.ids, [rule.by])[rule.by]]
        return np.unique(labels, return_inverse=True)[1][index.span_episodes]
    if rule.by != "task":
        raise CotrainError(f"`balance.by` names {rule.by!r}.", f"Choose from: {listing(['task', *fields])}.")
    usable = (usable_instructions(index.texts(text)) for text in range(len(index.text_offsets) - 1))
    labels = [wording_key(next((one.text for one in wordings if one.text), "")) for wordings in usable]
    return np.unique(labels, return_inverse=True)[1][index.span_texts]


def idle_starts(reader: Reader, robot: Robot, rule: SkipIdle, rows: int) -> Barred:
    """By episode, int64: the rows from which, for `rows` more, no watched dimension moves past the threshold."""
    pieces = _watched(robot, rule)
    episodes = np.flatnonzero(reader.index.lengths)

    def tables(purpose: str) -> Iterator[tuple[int, np.ndarray]]:
        read = reader.whole_episodes(episodes, list(robot.column_widths))
        for episode, columns in tracked(read, purpose, len(episodes)):
            if not isinstance(columns, DataFault):  # reported when indexing
                yield episode, gather({"all": pieces}, columns)["all"]

    def compute() -> Arrays:
        least, most = np.full((2, sum(piece.width for piece in pieces)), [[np.inf], [-np.inf]])
        for _, values in tables("Measuring ranges"):
            least = np.minimum(least, values.min(axis=0, where=np.isfinite(values), initial=np.inf))
            most = np.maximum(most, values.max(axis=0, where=np.isfinite(values), initial=-np.inf))
        tolerance = rule.threshold * (most - least)
        found = {episode: _still_rows(values, tolerance, rows) for episode, values in tables("Finding idle starts")}
        return _packed(found)

    return _unpacked(cached("idle", digest(reader.index.files_digest, pieces, rule.threshold, rows), compute))


def _watched(robot: Robot, rule: SkipIdle) -> tuple[Piece, ...]:
    absolute = [(part.name, robot.action[part.name]) for part in robot.embodiment.action if part.absolute]
    parts = [*robot.state.items(), *absolute]
    if not parts:
        raise CotrainError("`skip_idle` needs a state or an absolute action, and there is none.", "Remove it.")
    if unknown := set(rule.parts or ()) - dict(parts).keys():
        raise CotrainError(
            f"`skip_idle` cannot watch {listing(sorted(unknown))}.", f"Choose from: {listing(dict(parts))}."
        )
    return tuple(piece for name, pieces in parts if name in (rule.parts or [name]) for piece in pieces)


def _still_rows(values: np.ndarray, tolerance: np.ndarray, rows: int) -> np.ndarray:
    """`values` is [length, width]. The last rows, which have too few after them, go with the last that has enough."""
    highest = lowest = values
    covered, size = 1, min(rows + 1, len(values))
    while covered < size:  # the extremes of ever longer runs of rows
        shift = min(covered, size - covered)
        highest, lowest = np.maximum(highest[:-shift], highest[shift:]), np.minimum(lowest[:-shift], lowest[shift:])
        covered += shift
    with np.errstate(invalid="ignore"):  # rows that are not finite count as moving
        still = (highest - lowest <= tolerance).all(axis=1)
    return np.flatnonzero(np.pad(still, (0, size - 1), mode="edge"))
