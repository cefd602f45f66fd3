"""Find a video folder's list, if it has one."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from cotrain.errors import CotrainError, Outage, listing
from cotrain.formats.clips.entries import LIST_FOLDERS, path_column
from cotrain.formats.clips.files import Files, is_picture, is_video
from cotrain.formats.clips.lists import SPREADSHEETS, TABLE_SUFFIXES, read_list
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Sheet
from cotrain.formats.clips.sidecars import TEXT_SUFFIXES, Sidecars

_METADATA = tuple(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)
_LINES = re.compile(r"videos?\.txt", re.IGNORECASE)
_PAPERWORK = (".md", ".pdf", "license", "license.txt", "readme", "readme.txt", "thumbs.db", "desktop.ini")
_ENDINGS = (*TABLE_SUFFIXES, *SPREADSHEETS, "videos.txt", "video.txt")
_MOST_TRIED = 16
_CHOOSE = "Give one as the dataset's `path`, or as the option `list`. If none is, set `list: false`."


def are_clips(names: Sequence[str]) -> bool:
    """Whether these files are videos, with something that may describe them or with nothing else.

    Videos among other files may be a robot's, whose numbers would be lost.
    """
    if not any(map(is_video, names)):
        return False
    if possible_lists(names) or any(map(Sidecars(names, (*TEXT_SUFFIXES, ".json")).of, filter(is_video, names))):
        return True
    others = (name for name in names if not is_video(name) and not is_picture(name))
    is_lerobots = "chunk-000/" in names[0]
    return not is_lerobots and all(name.lower().endswith(_PAPERWORK) for name in others)


def possible_lists(names: Sequence[str]) -> list[str]:
    """The files that may be the folder's list, from their names alone."""
    tables = [name for name in names if name.lower().endswith(_ENDINGS)]
    if named := [name for name in tables if _is_metadata(name)]:
        return [name for name in named if "/" not in name] or named
    tables = [name for name in tables if not name.lower().endswith(".txt") or _LINES.fullmatch(name)]
    if any(name.lower().endswith(".json") for name in tables):
        sidecars = set(map(Sidecars(tables, (".json",)).of, filter(is_video, names)))
        tables = [name for name in tables if name not in sidecars]
    # video2dataset keeps a table of its downloads and their counts beside each numbered tar.
    shards = (
        {name[: -len(".tar")] for name in names if name.endswith(".tar") and name[-5:-4].isdecimal()} if tables else ()
    )
    tables = [name for name in tables if name.removesuffix(".parquet").removesuffix("_stats.json") not in shards]
    at_the_top = [name for name in tables if "/" not in name]
    return at_the_top or [name for name in tables if posixpath.dirname(name).lower() in LIST_FOLDERS]


def read_possible_lists(
    files: Files, names: Sequence[str], options: ClipOptions
) -> tuple[list[Sheet], CotrainError | None]:
    """Those that are lists and, if none is, why a file that looked like one is not."""
    by_folder = any(map(_is_metadata, names))  # each folder has a list of its own
    if not by_folder and len(names) > _MOST_TRIED:
        return [], _several(files, names)
    sheets, refusals = [], []
    for name in names:
        try:
            path_column(sheet := read_list(files.storage, name, options), options)
            sheets.append(sheet)
        except Outage:
            raise
        except CotrainError as refusal:
            # Any folder may hold some JSON. Without a table that cannot be read, clips would be lost.
            is_table = not name.lower().endswith((".json", *SPREADSHEETS))
            if is_table and (by_folder or "column" not in refusal.cause):
                raise
            refusals.append(refusal)
    if by_folder and sheets and refusals:
        raise refusals[0]
    rivals = defaultdict(list)
    for sheet in sheets:
        rivals[posixpath.dirname(sheet.file.name) if by_folder else ""].append(sheet.file.name)
    if several := next((names for names in rivals.values() if len(names) > 1), None):
        raise _several(files, several)
    return sheets, None if sheets else next(iter(refusals), None)


def _is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in _METADATA


def _several(files: Files, names: Sequence[str]) -> CotrainError:
    return CotrainError(f"any of {listing(names, 8)} could be its list of clips.", _CHOOSE, file=files.storage.location)
