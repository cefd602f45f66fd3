"""From the rows of a list to clips."""

import posixpath
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from cotrain import limits
from cotrain.errors import CotrainError, listing
from cotrain.formats.clips.catalogue import Cut
from cotrain.formats.clips.cuts import read_cuts
from cotrain.formats.clips.files import Files, is_picture, is_video
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import PATH_NAMES, TEXT_NAMES, Row, Sheet, column_like, named_column, squashed
from cotrain.lazy import cached_property
from cotrain.storage.folder import stays_inside

MOST_WORDINGS = 16
LIST_FOLDERS = ("annotations", "annotation", "captions", "labels", "lists", "metadata", "splits")
_ROWS_LOOKED_AT = 8
_DEEPEST_PREFIX = 32
_ELSEWHERE = re.compile(r"[A-Za-z]:/|[A-Za-z][\w+]*://")


class Entry(NamedTuple):
    """One clip."""

    video: str  # as `Files` names it
    cut: Cut = Cut()
    captions: Sequence[str] = ()  # wordings of one caption


def path_column(sheet: Sheet, options: ClipOptions) -> str:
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


def text_columns(sheet: Sheet, options: ClipOptions) -> list[str]:
    """The caption's, and its numbered copies."""
    if options.text_column is False:
        return []
    if options.text_column:
        return [named_column(sheet, "text_column", options.text_column)]
    first = column_like(sheet.columns, [rf"({pattern})\d*" for pattern in TEXT_NAMES])
    stem = squashed(first or "").rstrip("0123456789")
    return [column for column in sheet.columns if first and squashed(column).rstrip("0123456789") == stem]


def entries_of(sheet: Sheet, files: Files, options: ClipOptions, *, searches: bool) -> list[Entry]:
    """Of `clip_rows`. With `searches`, a video that is not where the list says is looked for among the files."""
    column, texts = path_column(sheet, options), text_columns(sheet, options)
    paths = _Paths(sheet, files, options, searches=searches)
    videos = [paths.video(at, column, _alone(row.get(column))) for at, row in enumerate(sheet.rows)]
    return [
        Entry(video, cut, _captions(sheet, at, texts))
        for at, (video, cut) in enumerate(zip(videos, read_cuts(sheet, videos, options), strict=True))
        if video is not None
    ]


def clip_rows(sheet: Sheet, options: ClipOptions) -> list[Row]:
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


def _captions(sheet: Sheet, row: int, columns: Sequence[str]) -> list[str]:
    found = []
    for column in columns:
        cell = sheet.rows[row].get(column)
        if (texts := [cell.strip()] if isinstance(cell, str) else wordings(cell)) is None:
            raise sheet.error(row, f"{column} is {repr(cell)[:60]}.", "Make it text, or set the option `text_column`.")
        found += texts
    return list(filter(None, found))[:MOST_WORDINGS]


class _Paths:
    def __init__(self, sheet: Sheet, files: Files, options: ClipOptions, *, searches: bool) -> None:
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
