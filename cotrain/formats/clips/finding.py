"""Find a video folder's list, if it has one."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from cotrain.errors import CotrainError, Outage, listing
from cotrain.formats.clips.entries import path_column
from cotrain.formats.clips.files import Files, is_video
from cotrain.formats.clips.lists import TABLE_SUFFIXES, read_list
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Sheet
from cotrain.formats.clips.sidecars import TEXT_SUFFIXES, Sidecars

_METADATA = tuple(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)
_LINES = re.compile(r"videos?\.txt", re.IGNORECASE)
_MOST_TRIED = 16
_CHOOSE = "Give one as the dataset's `path`, or as the option `list`."


def has_captions(names: Sequence[str]) -> bool:
    """Whether these files hold videos, and something that may describe them."""
    videos, sidecars = list(filter(is_video, names)), Sidecars(names, (*TEXT_SUFFIXES, ".json"))
    return bool(videos) and (any(map(sidecars.of, videos)) or bool(_named_metadata(names) or _at_the_top(names)))


def find_lists(files: Files, options: ClipOptions) -> tuple[list[Sheet], CotrainError | None]:
    """The lists and, if there are none, why a file that looked like one is not."""
    if by_folder := _named_metadata(files.loose):
        folders = [""] if "" in by_folder else sorted(by_folder)
        for folder in folders:
            if len(by_folder[folder]) > 1:
                raise _several(files, by_folder[folder])
        names = [by_folder[folder][0] for folder in folders]
    else:
        names = _at_the_top(files.loose)
        stems = {name.lower().rpartition(".")[0] for name in files.loose if is_video(name)} if names else set()
        names = [name for name in names if not (name.lower().endswith(".json") and name[:-5].lower() in stems)]
        if len(names) > _MOST_TRIED:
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
            if not name.lower().endswith(".json") and (by_folder or "column" not in refusal.cause):
                raise
            refusals.append(refusal)
    if by_folder and sheets and refusals:
        raise refusals[0]
    if len(sheets) > 1 and not by_folder:
        raise _several(files, [sheet.file.name for sheet in sheets])
    return sheets, None if sheets else next(iter(refusals), None)


def _named_metadata(names: Sequence[str]) -> dict[str, list[str]]:
    """By folder."""
    found = defaultdict(list)
    for name in names:
        if name.lower().endswith(_METADATA) and posixpath.basename(name).lower() in _METADATA:
            found[posixpath.dirname(name)].append(name)
    return found


def _at_the_top(names: Sequence[str]) -> list[str]:
    return sorted(
        one for one in names if "/" not in one and (one.lower().endswith(TABLE_SUFFIXES) or _LINES.fullmatch(one))
    )


def _several(files: Files, names: Sequence[str]) -> CotrainError:
    return CotrainError(f"any of {listing(names, 8)} could be its list of clips.", _CHOOSE, file=files.storage.location)
