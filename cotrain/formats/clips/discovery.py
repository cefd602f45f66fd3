"""The clips of a video folder, from its lists and the names of its files, with their captions and fields."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from cotrain.arrays import evenly
from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault, Outage, listing
from cotrain.formats.clips.captions import (
    LIST_FOLDERS,
    TEXT_SUFFIXES,
    Entry,
    Sidecars,
    caption_in,
    captioned_members,
    clip_rows,
    entries_of,
    path_column,
    read_caption,
    read_record,
    text_columns,
)
from cotrain.formats.clips.clip_list import ClipList, cut_array
from cotrain.formats.clips.files import COMPRESSED_TARS, VIDEO_SUFFIXES, Files, in_natural_order, is_picture, is_video
from cotrain.formats.clips.list_parsing import SPREADSHEETS, TABLE_SUFFIXES, captions_beside, read_list
from cotrain.formats.clips.table import ClipOptions, ClipTable, Row, field_name, field_values
from cotrain.formats.walk import without_linked_copies
from cotrain.progress import tracked
from cotrain.storage.base import LfsPointer, Storage

_METADATA = tuple(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)
_LINES = re.compile(r"videos?\.txt", re.IGNORECASE)
_PAPERWORK = (".md", ".pdf", "license", "license.txt", "readme", "readme.txt", "thumbs.db", "desktop.ini")
_ENDINGS = (*TABLE_SUFFIXES, *SPREADSHEETS, "videos.txt", "video.txt")
_MOST_TRIED = 16
_CHOOSE = "Give one as the dataset's `path`, or as the option `list`. If none is, set `list: false`."

_VERSION = 4
_UNREAD_VIDEOS = (".mpg", ".mpeg", ".flv", ".wmv", ".mts", ".m2ts", ".ogv")

_RECORDS_LOOKED_AT = 16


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
) -> tuple[list[ClipTable], CotrainError | None]:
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


def catalogue_of(files: Files, named: str | None, options: ClipOptions) -> tuple[ClipList, str]:
    """With a key that changes whenever it would. `named` is the list that the recipe gives."""
    is_sought = not named and options.list is None
    lists = [named] if named else possible_lists(files.loose) if is_sought else []
    paired = [captions_beside(files.storage, name, options) for name in lists]
    files.storage.fetch(read := [*lists, *filter(None, paired)])
    key = digest(_VERSION, files.storage.location, options.model_dump(), named, read, files.versions(read))

    def made(key: str, *, searches: bool) -> ClipList:
        def make() -> ClipList:
            sheets, refusal = _sheets(files, lists, options, is_sought=is_sought)
            if not searches:
                return _listed(sheets, _entries(sheets, files, options, searches=False), options)
            return _searched(files, sheets, refusal, options, is_sought=is_sought)

        return ClipList.from_arrays(cached("catalogues", key, lambda: make().arrays()))

    # A list that says everything spares a walk through its folder, which may hold far more than the dataset.
    if named and not files.is_remote:
        direct = made(key, searches=False)
        is_captioned = (direct.captions or options.text_column is False) and not options.caption_from
        if direct.videos and is_captioned and all(is_video(name) and files.exists(name) for name in set(direct.videos)):
            return direct, key
    key = digest(key, files.listing_key())
    return made(key, searches=True), key


def _sheets(
    files: Files, lists: Sequence[str], options: ClipOptions, *, is_sought: bool
) -> tuple[list[ClipTable], CotrainError | None]:
    if is_sought:
        return read_possible_lists(files, lists, options)
    return [read_list(files.storage, name, options) for name in lists], None


def _entries(sheets: Sequence[ClipTable], files: Files, options: ClipOptions, *, searches: bool) -> list[Entry]:
    return [entry for sheet in sheets for entry in entries_of(sheet, files, options, searches=searches)]


def _listed(sheets: Sequence[ClipTable], entries: Sequence[Entry], options: ClipOptions) -> ClipList:
    has_captions = any(text_columns(sheet, options) for sheet in sheets)
    pictures = sum(len(sheet.rows) for sheet in sheets) - len(entries) if sheets else 0
    return ClipList(
        videos=[entry.video for entry in entries],
        cuts=cut_array([entry.cut for entry in entries]),
        captions=[list(entry.captions) for entry in entries] if has_captions else [],
        sidecars=[],
        records=[],
        lists=[sheet.file.name for sheet in sheets],
        columns=list(dict.fromkeys(column for sheet in sheets for column in sheet.columns)),
        notes=[f"{pictures} row(s) of the list name pictures, and are left out."] if pictures else [],
    )


def _searched(
    files: Files, sheets: Sequence[ClipTable], refusal: CotrainError | None, options: ClipOptions, *, is_sought: bool
) -> ClipList:
    videos = [] if sheets else in_natural_order(without_linked_copies(files.storage, files.videos))
    entries = _entries(sheets, files, options, searches=True) if sheets else map(Entry, videos)
    found = _listed(sheets, list(entries), options)
    if not found.videos:
        raise _no_videos(files, sheets, refusal)
    records = Sidecars(files.names, (".json",))
    if not sheets and any(names := [records.of(video) for video in found.videos]):
        found.records.extend(names)
    if options.caption_from:
        found.captions[:] = [_named(video, options.caption_from) for video in found.videos]
    elif not found.captions and options.text_column is not False:
        texts = Sidecars([] if options.text_column else files.names, TEXT_SUFFIXES)
        names = [texts.of(video) for video in found.videos]
        members = captioned_members(files, found.videos, options.text_column) if not any(names) else []
        fallbacks = zip_longest(names, members, found.videos)
        if not any(names := [text or member or records.of(video) for text, member, video in fallbacks]):
            _refuse_unread_captions(sheets, refusal)
        else:
            found.sidecars.extend(names)
    found.notes.extend(_notes(files, found, refusal, is_sought=is_sought))
    return found


def _named(video: str, part: str) -> list[str]:
    folder, own = posixpath.split(video)
    name = posixpath.basename(folder) if part == "folder" else own.rpartition(".")[0]
    return [caption] if (caption := " ".join(name.replace("_", " ").split())) else []


def _no_videos(files: Files, sheets: Sequence[ClipTable], refusal: CotrainError | None) -> CotrainError:
    if sheets:
        return CotrainError("it lists no video.", "Add a row for each clip.", file=sheets[0].file)
    files.refuse_compressed()
    advice = f"Their names must end in one of: {listing(VIDEO_SUFFIXES)}."
    return refusal or CotrainError("it holds no video files.", advice, file=files.location)


def _refuse_unread_captions(sheets: Sequence[ClipTable], refusal: CotrainError | None) -> None:
    if refusal:
        raise refusal.about(advice=f"{refusal.advice} If it is no list of clips, set the option `list: false`.")
    for sheet in sheets:
        if len(sheet.columns) > 1:
            raise CotrainError(
                f"none of its columns ({listing(sheet.columns)}) is known to hold captions.",
                "Name one with the option `text_column`, or set that to false.",
                file=sheet.file,
            )


def _notes(files: Files, found: ClipList, refusal: CotrainError | None, *, is_sought: bool) -> Iterator[str]:
    if refusal:
        yield f"This is not taken for a list of clips: {refusal.cause}"
    if found.lists and is_sought:
        listed = set(found.videos)
        if unlisted := [name for name in files.loose if name not in listed and is_video(name)]:
            yield f"Videos that are not in {listing(found.lists, 3)} are left out: {listing(unlisted, 3)}."
    if not found.lists and (unread := [name for name in files.names if name.lower().endswith(_UNREAD_VIDEOS)]):
        yield f"Videos in other containers are left out: {listing(unread, 3)}. Convert them to MP4."


class Clips:
    """A clip's number is its position in the catalogue: the list's order, or else that of the files' names."""

    def __init__(self, storage: Storage, file: str | None, options: ClipOptions) -> None:
        is_tar = file is not None and file.lower().endswith((".tar", *COMPRESSED_TARS))
        self.files, self._options = Files(storage, file if is_tar else None), options
        self.catalogue, self.key = catalogue_of(self.files, options.list or (None if is_tar else file), options)

    @cached_property
    def wordings(self) -> int:
        """The most that a caption has."""
        if not (names := list(filter(None, self.catalogue.sidecars))):
            return max(map(len, self.catalogue.captions), default=0)
        if any(name.lower().endswith(TEXT_SUFFIXES) for name in names):
            return 1
        key, records, faults = self._options.text_column or None, self._some_records(names), []
        for name, record in records.items():
            try:
                if caption_in(record, key, self.files.file(name)):
                    return 1
            except DataFault as fault:
                faults.append(fault)
        if faults:
            raise CotrainError(faults[0].cause, faults[0].advice).about(file=faults[0].file)
        if key:
            keys = listing(dict.fromkeys(one for record in records.values() for one in record))
            advice = f"Set `text_column` to one of: {keys}."
            raise CotrainError(f"it has no text under {key!r}.", advice, file=self.files.file(names[0]))
        return 0

    def captions(self, clip: int) -> Sequence[str | None]:
        catalogue = self.catalogue
        if not (name := catalogue.sidecars and catalogue.sidecars[clip]):
            return catalogue.captions[clip] if catalogue.captions else ()
        file = self.files.file(name)
        if name.lower().endswith(TEXT_SUFFIXES):
            return [read_caption(file)]
        return [caption_in(read_record(file), self._options.text_column or None, file)]

    def sidecars_key(self, clips: Sequence[int]) -> str:
        sidecars = self.catalogue.sidecars
        return self.files.versions([name for clip in clips if (name := sidecars[clip])] if sidecars else [])

    def field_names(self) -> list[str]:
        records = self._some_records(list(filter(None, self.catalogue.records))).values()
        columns = [*self.catalogue.columns, *(key for record in records for key in record)]
        return list(dict.fromkeys(["path", *map(field_name, columns)]))

    def field(self, name: str) -> list[Any]:
        """For each clip: a cell of its row, or else of its JSON file."""
        if name == "path":
            return self.catalogue.videos

        def read() -> Arrays:
            values = self._listed(name) if self.catalogue.lists else self._recorded(name)
            return {"values": to_array({"values": json.loads(json.dumps(values, default=str))})}  # dates, say

        key = digest(self.key, name, self.files.versions(list(filter(None, self.catalogue.records))))
        return list(from_array(cached("fields", key, read)["values"])["values"])

    def _listed(self, field: str) -> list[Any]:
        values: list[Any] = []
        for name in self.catalogue.lists:
            sheet = read_list(self.files.storage, name, self._options)
            column = next((column for column in sheet.columns if field_name(column) == field), "\0")
            cells = [row.get(column) for row in clip_rows(sheet, self._options)]
            values += field_values(cells, sheet.separator) if sheet.separator else cells
        return values

    def _recorded(self, field: str) -> list[Any]:
        names = self.catalogue.records
        records = map(self._record, tracked(names, f"Reading {field}", len(names)))
        return [{field_name(key): value for key, value in record.items()}.get(field) for record in records]

    def _some_records(self, names: Sequence[str]) -> dict[str, Row]:
        return {names[at]: self._record(names[at]) for at in evenly(len(names), _RECORDS_LOOKED_AT)} if names else {}

    def _record(self, name: str | None) -> Row:
        try:
            return read_record(self.files.file(name)) if name else {}
        except LfsPointer:
            raise
        except DataFault:  # a file that cannot be read has no fields
            return {}
