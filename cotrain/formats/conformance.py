"""Hold a format to what the rest of cotrain takes for granted, on a small dataset of its own."""

import io
import math
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cotrain import limits
from cotrain.arrays import evenly
from cotrain.errors import CotrainError, DataFault, brief
from cotrain.formats.base import Format, Schema, Table
from cotrain.formats.detect import open_format
from cotrain.video.frames import EpisodeRows, Frames

_EPISODES, _FRAMES, _FILES_DAMAGED = 4, 6, 12
_MOST_BYTES = 1024 * limits.MIB


class _Breach(Exception):
    pass


def check_format(
    path: str | PathLike[str],
    *,
    format: str | None = None,
    fps: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Raise a `CotrainError` that lists each rule that the dataset's reader breaks.

    `path` is a small, sound dataset. It is copied, and the copy is read, and then damaged and read again.
    """
    source = Path(path).absolute()
    folder = source.parent if source.is_file() else source
    if sum(file.stat().st_size for file in _files(folder)) > _MOST_BYTES:
        raise CotrainError(f"too large to copy (over {_MOST_BYTES >> 20} MiB).", "Use a few episodes.", file=folder)
    open_format(str(source), retry_seconds=0, format=format, fps=fps, options=options)  # for a message with its path
    breaches: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, folder.name)
        for file in _files(folder):
            (target := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        address = str(copy / source.relative_to(folder))
        opener = partial(open_format, address, retry_seconds=0, format=format, fps=fps, options=options)
        before = _stamps(copy)
        with _noting(breaches, "A sound dataset"):
            _check_sound(opener, breaches)
        if _stamps(copy) != before:
            breaches.append("It wrote into the dataset.")
        if not breaches:
            _check_damaged(opener, copy, breaches)
    if breaches:
        listed = "".join(f"\n  {breach}" for breach in dict.fromkeys(breaches))
        raise CotrainError(f"its reader breaks these rules:{listed}\n", "See docs/extending.md.", file=source)


def _check_sound(opener: Callable[[], Format], breaches: list[str]) -> None:
    reader = opener()
    listed = reader.episodes()
    numbers = np.asarray(listed.numbers, np.int64)
    _require(len(numbers) and numbers[0] >= 0 and (np.diff(numbers) > 0).all(), "episodes() must rise, from 0 or more")
    _require(listed.lengths is None or len(listed.lengths) == len(numbers), "episodes() must give a length for each")
    _require(np.array_equal(opener().episodes().numbers, numbers), "episodes() must be the same each time")
    with _noting(breaches, "episode_fields()"):
        fields = reader.episode_fields(names := reader.episode_field_names())
        _require(all(len(fields.get(name, ())) == len(numbers) for name in names), "it must give a value an episode")
    kept = numbers[~np.isin(numbers, list(listed.discarded))]
    schema = reader.schema(kept)
    _require(0 < schema.fps < math.inf, f"schema().fps is {schema.fps}")
    _require(schema.cameras, "schema() must name a camera")
    chosen = kept[evenly(len(kept), _EPISODES)]
    reader.fetch(kept, list(schema.cameras.values()))
    columns, texts = list(schema.columns), list(dict.fromkeys(schema.texts.values()))
    together = dict(reader.tables(chosen, columns, texts))
    _require(sorted(together) == chosen.tolist(), "tables() must give each episode that is asked for")
    for episode in chosen.tolist():
        with _noting(breaches, f"Episode {episode}"):
            table = reader.table(episode, columns, texts)
            _check_table(table, schema, texts)
            _require(_same(table, together[episode], columns, texts), "tables() and table() must agree")
            alone = opener()
            alone.episodes()
            alone.schema(kept)
            _require(_same(table, alone.table(episode, columns, texts), columns, texts), "table() must repeat itself")
            _check_rows(reader, episode, table, columns)
            name = reader.table_name(episode)
            _require(name is None or name in set(reader.files(chosen)), "files() must hold table_name()")
            for camera in schema.cameras.values() if table.length else ():
                with _noting(breaches, f"Episode {episode}, camera {camera}"):
                    _check_footage(reader, episode, camera, EpisodeRows(table.length, schema.fps, table.first_row))
    with _noting(breaches, "Pickling the reader, as a torch DataLoader may"):
        pickle.dump(reader, io.BytesIO())


def _check_table(table: Table, schema: Schema, texts: list[str]) -> None:
    for name, column in schema.columns.items():
        shape, wanted = np.shape(table.numbers.get(name, ())), (table.length, column.width)
        _require(shape == wanted or not table.length, f"column {name!r} is {list(shape)}, not {list(wanted)}")
    for name in texts if table.length else ():
        rows = table.texts.get(name, ())
        _require(len(rows) == table.length and not isinstance(rows, str), f"{name!r} must have a text for each row")
        _require(all(isinstance(row, str | None) for row in rows), f"each text of {name!r} must be a str or None")


def _check_rows(reader: Format, episode: int, table: Table, columns: list[str]) -> None:
    rows = range(table.length // 3, table.length - table.length // 4)
    some = reader.rows(episode, columns, rows, table.first_row) if columns and rows else {}
    for name in columns if rows else ():
        wanted = table.numbers[name][rows.start : rows.stop]
        _require(np.array_equal(some.get(name, ()), wanted, equal_nan=True), f"rows() and table() differ in {name!r}")


def _check_footage(reader: Format, episode: int, camera: str, rows: EpisodeRows) -> None:
    footage = reader.footage(episode, camera)
    wanted = np.unique(evenly(rows.length, _FRAMES))
    frames = footage.read(wanted, rows)
    _require(len(frames.clip) == len(frames.real) == len(wanted), "read() must give a frame for each row")
    footage.examine(rows)
    for at in reversed(range(len(wanted))):
        alone = footage.read(wanted[at : at + 1], rows)
        _require(np.array_equal(_pixels(alone, 0), _pixels(frames, at)), "a frame must not depend on the others read")


def _check_damaged(opener: Callable[[], Format], copy: Path, breaches: list[str]) -> None:
    """Any other exception would end a run of weeks, where a `DataFault` costs one sample."""
    files = _files(copy)
    one_of_each = {file.suffix: file for file in files}.values()
    for file in dict.fromkeys([*one_of_each, *(files[at] for at in evenly(len(files), _FILES_DAMAGED))]):
        content = file.read_bytes()
        for how, damaged in (("cut", content[: len(content) // 2]), ("empty", b""), ("missing", None)):
            file.unlink(missing_ok=True)
            if damaged is not None:
                file.write_bytes(damaged)
            try:
                with suppress(CotrainError):
                    _read_all(opener())
            except Exception as error:  # noqa: BLE001 - finding these is the point
                breaches.append(f"With {file.relative_to(copy)} {how}, it raised {_named(error)}, not a DataFault.")
                break
        file.write_bytes(content)


def _read_all(reader: Format) -> None:
    numbers = np.asarray(reader.episodes().numbers, np.int64)
    if not len(numbers):
        return
    schema = reader.schema(numbers)
    for episode, table in reader.tables(numbers, list(schema.columns), list(schema.texts.values())):
        for camera in schema.cameras.values() if isinstance(table, Table) and table.length else ():
            assert isinstance(table, Table)
            with suppress(DataFault):
                rows = EpisodeRows(table.length, schema.fps, table.first_row)
                reader.footage(episode, camera).read(np.array([table.length - 1]), rows)


def _same(one: Table, other: Table | DataFault, columns: list[str], texts: list[str]) -> bool:
    if not isinstance(other, Table) or not one.length == other.length > 0:
        return isinstance(other, Table) and one.length == other.length
    numbers = all(np.array_equal(one.numbers[name], other.numbers[name], equal_nan=True) for name in columns)
    return numbers and all(list(one.texts[name]) == list(other.texts[name]) for name in texts)


def _pixels(frames: Frames, at: int) -> np.ndarray:
    return np.asarray(frames.clip.pixels[frames.clip.order[at]])


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise _Breach(rule)


@contextmanager
def _noting(breaches: list[str], where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - finding these is the point
        breaches.append(f"{where}: {error if isinstance(error, _Breach) else _named(error)}.")


def _named(error: Exception) -> str:
    return f"{type(error).__name__} ({brief(error)})"


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _stamps(folder: Path) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in _files(folder)}
