"""From the rows of a list to clips, and captions in a small file for each video."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from cotrain import limits
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.clips.bounds import read_cuts
from cotrain.formats.clips.clip_list import Cut
from cotrain.formats.clips.files import Files, is_picture, is_video
from cotrain.formats.clips.table import (
    PATH_NAMES,
    TEXT_NAMES,
    ClipOptions,
    ClipTable,
    Row,
    column_like,
    exactly,
    named_column,
    squashed,
)
from cotrain.storage.base import File
from cotrain.storage.local import stays_inside
from cotrain.storage.text_files import parse_json, read_text

MOST_WORDINGS = 16
LIST_FOLDERS = ("annotations", "annotation", "captions", "labels", "lists", "metadata", "splits")
_ROWS_LOOKED_AT = 8
_DEEPEST_PREFIX = 32
_ELSEWHERE = re.compile(r"[A-Za-z]:/|[A-Za-z][\w+]*://")

SIDECAR_BYTES = 16 * limits.MIB
TEXT_SUFFIXES = (".txt", ".caption")
_SAMPLES_LOOKED_AT = 4
_SORTING_FOLDERS = {"videos", "video", "clips", "metas", "captions", "prompts", "texts"}


class Entry(NamedTuple):
    """One clip."""

    video: str  # as `Files` names it
    cut: Cut = Cut()
    captions: Sequence[str] = ()  # wordings of one caption


def path_column(sheet: ClipTable, options: ClipOptions) -> str:
    """By its name, or else the only one whose cells name videos."""
    if options.path_column:
        return named_column(sheet, "path_column", options.path_column)
    first = sheet.rows[:_ROWS_LOOKED_AT]
    videos = [column for column in sheet.columns if any(is_video(str(row.get(column))) for row in first)]
    column = column_like(videos, PATH_NAMES) or column_like(sheet.columns, PATH_NAMES)
    if (column := column or (videos[0] if len(videos) == 1 else None)) is None:
        raise CotrainError(
            f"none of its columns ({listing(sheet.columns)}) is known to name video files."
            if sheet.rows
            else "it is empty.",
            "Give it a column `video`, or name the column with the option `path_column`.",
            file=sheet.file,
        )
    return column


def text_columns(sheet: ClipTable, options: ClipOptions) -> list[str]:
    """The caption's, and its numbered copies."""
    if options.text_column is False:
        return []
    if options.text_column:
        return [named_column(sheet, "text_column", options.text_column)]
    first = column_like(sheet.columns, [rf"({pattern})\d*" for pattern in TEXT_NAMES])
    stem = squashed(first or "").rstrip("0123456789")
    return [column for column in sheet.columns if first and squashed(column).rstrip("0123456789") == stem]


def entries_of(sheet: ClipTable, files: Files, options: ClipOptions, *, searches: bool) -> list[Entry]:
    """Of `clip_rows`. With `searches`, a video that is not where the list says is looked for among the files."""
    column, texts = path_column(sheet, options), text_columns(sheet, options)
    paths = _Paths(sheet, files, options, searches=searches)
    videos = [paths.video(at, column, _alone(row.get(column))) for at, row in enumerate(sheet.rows)]
    return [
        Entry(video, cut, _captions(sheet, at, texts))
        for at, (video, cut) in enumerate(zip(videos, read_cuts(sheet, videos, options), strict=True))
        if video is not None
    ]


def clip_rows(sheet: ClipTable, options: ClipOptions) -> list[Row]:
    """Those that do not name a picture."""
    column = path_column(sheet, options)
    return [row for row in sheet.rows if not is_picture(str(_alone(row.get(column))).strip())]


def wordings(cell: Any) -> list[str] | None:
    """None if the cell is not text."""
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, dict | list | bytes) for item in items):
        return None
    return [text for item in items if item is not None and item == item and (text := str(item).strip())]


def _alone(cell: Any) -> Any:
    """Data-Juicer keeps each path in a list of one."""
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _captions(sheet: ClipTable, row: int, columns: Sequence[str]) -> list[str]:
    found = []
    for column in columns:
        cell = sheet.rows[row].get(column)
        if (texts := [cell.strip()] if isinstance(cell, str) else wordings(cell)) is None:
            raise sheet.error(row, f"{column} is {repr(cell)[:60]}.", "Make it text, or set the option `text_column`.")
        found += texts
    return list(filter(None, found))[:MOST_WORDINGS]


class _Paths:
    def __init__(self, sheet: ClipTable, files: Files, options: ClipOptions, *, searches: bool) -> None:
        self._sheet, self._files, self._options, self._searches = sheet, files, options, searches
        own = posixpath.dirname(sheet.file.name)
        self._folder = own if options.video_folder is None else options.video_folder
        # The recipe itself has named this folder.
        self._allowed = files.name_of(posixpath.normpath(self._folder or ".")).rstrip("/") + "/"
        self._found: dict[str, str] = {}

    def video(self, row: int, column: str, cell: Any) -> str | None:
        """Its name among the files, whether or not it is there. None for a picture."""
        path = str(cell).strip() if isinstance(cell, str | int) else ""
        if not path or len(path) > limits.PATH_CHARACTERS or re.search("[\0-\x1f\ud800-\udfff]", path):
            found = "empty" if cell in (None, "") else repr(cell)[:60]
            raise self._sheet.error(row, f"{column} is {found}.", "Name a video file there, or remove the row.")
        if is_picture(path):
            return None
        if path not in self._found:
            self._found[path] = self._find(row, path.replace("\\", "/"))
        return self._found[path]

    def _find(self, row: int, path: str) -> str:
        files = self._files
        if prefix := self._options.strip_prefix:
            path = path.removeprefix(prefix.replace("\\", "/").rstrip("/") + "/")
        inside = path.removeprefix(f"{files.storage.location}/")
        if files.storage.is_remote and inside != path and stays_inside(inside):
            return inside
        if _ELSEWHERE.match(path):
            raise self._unreachable(row, path, "is not on this machine", "Give paths from the list's folder.")
        name = files.name_of(given := posixpath.normpath(posixpath.join(self._folder, path) if self._folder else path))
        if files.storage.is_remote and name.startswith("/") and not given.startswith("/"):
            advice = "At an address, the list must be in a folder that holds its videos: move it up."
            raise self._sheet.error(row, f"{path} is outside the list's folder.", advice)
        if name.startswith("/"):
            is_named = posixpath.normpath(name).startswith(posixpath.normpath(self._allowed) + "/")
            if is_named and not posixpath.splitext(name)[1]:
                advice = "Give a folder that holds both as `path`, with `format: videos` and the option `list`."
                raise self._sheet.error(row, f"{path} has no suffix, and only the dataset is searched for ids.", advice)
            if self._options.allow_outside or is_named:
                return name
            advice = "Move the file into the dataset or, if you trust the list, set the option `allow_outside: true`."
            raise self._unreachable(row, path, "is outside the dataset", advice)
        if not self._searches or (is_video(name) and files.is_listed(name)):
            return name
        # A list in a folder of its own may count from the top, and an id names no folder and no suffix.
        found = files.videos_called(name) or files.videos_called(posixpath.normpath(path))
        found = [video for video in found if video.startswith(self._searched)]
        if len(found) > 1:
            advice = "Give its whole path, or set the option `video_folder`."
            raise self._sheet.error(row, f"{path} could be any of {listing(found, 4)}.", advice)
        return found[0] if found else name

    @cached_property
    def _searched(self) -> str:
        """What train/metadata.csv lacks is not to be made up from test/, whose videos have the same names."""
        folder = self._allowed.removeprefix("./")
        is_beside = posixpath.basename(self._sheet.file.name).lower().startswith("metadata.")
        is_beside &= folder.lower().rstrip("/") not in LIST_FOLDERS
        keeps_to_it = self._options.video_folder or is_beside
        return folder if keeps_to_it or any(video.startswith(folder) for video in self._files.videos) else ""

    def _unreachable(self, row: int, path: str, cause: str, advice: str) -> CotrainError:
        """Lists often keep the whole paths of the machine that they were made on."""
        for at in (slash.start() for slash in islice(re.finditer("(?<=[^/])/(?=[^/])", path), _DEEPEST_PREFIX)):
            tail = posixpath.join(self._folder, path[at + 1 :])
            if stays_inside(tail) and self._files.storage.has(tail):
                advice = f"If the dataset was moved, set the option `strip_prefix: {path[:at]}`. {advice}"
                break
        return self._sheet.error(row, f"{path} {cause}.", advice)


class Sidecars:
    """The files that end in one of `suffixes`, by the video that each goes with."""

    def __init__(self, names: Sequence[str], suffixes: tuple[str, ...]) -> None:
        self._names, own = names, [name for name in names if name.lower().endswith(suffixes)]
        self._exact = _ByStem({name.rpartition(".")[0]: name for name in own})
        self._folded = _ByStem({name.lower().rpartition(".")[0]: name for name in own})

    def of(self, video: str) -> str | None:
        """In another letter case only if no other video has it, as ids such as YouTube's differ by case alone."""
        if found := self._exact.of(video):
            return found
        found = self._folded.of(video.lower())
        return found if found and found not in self._taken else None

    @cached_property
    def _taken(self) -> set[str | None]:
        return {self._exact.of(name) for name in self._names if is_video(name)}


def captioned_members(files: Files, videos: Sequence[str], key: str | None) -> list[str | None]:
    """For each video in a tar, the member with its caption, where a sample has several such as KEY.meta.json.

    Which ending that is, is learnt from the first few samples. Empty if they have none.
    """
    keys = {video: _sample_key(video) for video in videos if ".tar/" in video}
    if len(set(keys.values())) < len(keys):  # videos that share a key have captions under their whole names
        return []
    first = set(islice(keys.values(), _SAMPLES_LOOKED_AT))
    texts = [name for name in files.names if name.lower().endswith((*TEXT_SUFFIXES, ".json"))] if first else []
    for name in sorted((name for name in texts if _sample_key(name) in first), key=lambda name: name.endswith(".json")):
        file = files.file(name)
        with suppress(DataFault):
            if caption_in(read_record(file), key, file) if name.lower().endswith(".json") else not key:
                ending, known = name.removeprefix(_sample_key(name)), set(texts)
                members = (f"{keys.get(video)}{ending}" for video in videos)
                return [member if member in known else None for member in members]
    return []


def _sample_key(name: str) -> str:
    """In WebDataset, it ends at the first dot."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]


class _ByStem:
    def __init__(self, beside: dict[str, str]) -> None:
        self._beside = beside

    def of(self, path: str) -> str | None:
        if not self._beside:
            return None
        if found := self._beside.get(stem := path.rpartition(".")[0]) or self._beside.get(path):
            return found
        if ".tar/" in path:
            return self._beside.get(_sample_key(path))
        return self._apart.get(_unsorted(stem))

    @cached_property
    def _apart(self) -> dict[str, str]:
        return {_unsorted(stem): name for stem, name in self._beside.items() if _is_among_texts(stem)}


def _is_among_texts(stem: str) -> bool:
    return not {"metas", "captions", "prompts", "texts"}.isdisjoint(stem.lower().split("/")[:-1])


def _unsorted(stem: str) -> str:
    folder, _, own = stem.rpartition("/")
    return f"{_unsorted_folder(folder)}/{own}"


@lru_cache(maxsize=64)
def _unsorted_folder(folder: str) -> str:
    return "/".join(part for part in folder.split("/") if part.lower() not in _SORTING_FOLDERS)


def read_caption(file: File) -> str | None:
    return _text(file).strip() or None


def read_record(file: File) -> Row:
    record = parse_json(_text(file), file)
    return record if isinstance(record, dict) else {"caption": record}


def caption_in(record: Row, key: str | None, file: File) -> str | None:
    """The first wording under `key`, or under one of the usual names."""
    key = column_like(record, exactly(key) if key else TEXT_NAMES)
    if (texts := wordings(record.get(key or "\0"))) is None:
        raise DataFault(f"{key!r} is not text.", "Fix it, or set the option `text_column`.", file=file)
    return next(iter(texts), None)


def _text(file: File) -> str:
    try:
        return read_text(file, SIDECAR_BYTES)
    except CotrainError as error:
        if type(error) is not CotrainError:
            raise
        raise DataFault(error.cause, error.advice).about(file=error.file) from None  # too large
