"""Make a video folder's catalogue from its lists and the names of its files, or take it from the cache."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from cotrain.cache import cached, digest
from cotrain.errors import CotrainError, listing
from cotrain.formats.clips.catalogue import Catalogue, cut_array
from cotrain.formats.clips.entries import Entry, entries_of, text_columns
from cotrain.formats.clips.files import VIDEO_SUFFIXES, Files, in_natural_order, is_video
from cotrain.formats.clips.finding import possible_lists, read_possible_lists
from cotrain.formats.clips.lists import captions_beside, read_list
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Sheet
from cotrain.formats.clips.sidecars import TEXT_SUFFIXES, Sidecars, captioned_members
from cotrain.formats.glancing import without_linked_copies

_VERSION = 4
_UNREAD_VIDEOS = (".mpg", ".mpeg", ".flv", ".wmv", ".mts", ".m2ts", ".ogv")


def catalogue_of(files: Files, named: str | None, options: ClipOptions) -> tuple[Catalogue, str]:
    """With a key that changes whenever it would. `named` is the list that the recipe gives."""
    is_sought = not named and options.list is None
    lists = [named] if named else possible_lists(files.loose) if is_sought else []
    paired = [captions_beside(files.storage, name, options) for name in lists]
    files.storage.fetch(read := [*lists, *filter(None, paired)])
    key = digest(_VERSION, files.storage.location, options.model_dump(), named, read, files.versions(read))

    def made(key: str, *, searches: bool) -> Catalogue:
        def make() -> Catalogue:
            sheets, refusal = _sheets(files, lists, options, is_sought=is_sought)
            if not searches:
                return _listed(sheets, _entries(sheets, files, options, searches=False), options)
            return _searched(files, sheets, refusal, options, is_sought=is_sought)

        return Catalogue.from_arrays(cached("catalogues", key, lambda: make().arrays()))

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
) -> tuple[list[Sheet], CotrainError | None]:
    if is_sought:
        return read_possible_lists(files, lists, options)
    return [read_list(files.storage, name, options) for name in lists], None


def _entries(sheets: Sequence[Sheet], files: Files, options: ClipOptions, *, searches: bool) -> list[Entry]:
    return [entry for sheet in sheets for entry in entries_of(sheet, files, options, searches=searches)]


def _listed(sheets: Sequence[Sheet], entries: Sequence[Entry], options: ClipOptions) -> Catalogue:
    has_captions = any(text_columns(sheet, options) for sheet in sheets)
    pictures = sum(len(sheet.rows) for sheet in sheets) - len(entries) if sheets else 0
    return Catalogue(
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
    files: Files, sheets: Sequence[Sheet], refusal: CotrainError | None, options: ClipOptions, *, is_sought: bool
) -> Catalogue:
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


def _no_videos(files: Files, sheets: Sequence[Sheet], refusal: CotrainError | None) -> CotrainError:
    if sheets:
        return CotrainError("it lists no video.", "Add a row for each clip.", file=sheets[0].file)
    files.refuse_compressed()
    advice = f"Their names must end in one of: {listing(VIDEO_SUFFIXES)}."
    return refusal or CotrainError("it holds no video files.", advice, file=files.location)


def _refuse_unread_captions(sheets: Sequence[Sheet], refusal: CotrainError | None) -> None:
    if refusal:
        raise refusal.about(advice=f"{refusal.advice} If it is no list of clips, set the option `list: false`.")
    for sheet in sheets:
        if len(sheet.columns) > 1:
            raise CotrainError(
                f"none of its columns ({listing(sheet.columns)}) is known to hold captions.",
                "Name one with the option `text_column`, or set that to false.",
                file=sheet.file,
            )


def _notes(files: Files, found: Catalogue, refusal: CotrainError | None, *, is_sought: bool) -> Iterator[str]:
    if refusal:
        yield f"This is not taken for a list of clips: {refusal.cause}"
    if found.lists and is_sought:
        listed = set(found.videos)
        if unlisted := [name for name in files.loose if name not in listed and is_video(name)]:
            yield f"Videos that are not in {listing(found.lists, 3)} are left out: {listing(unlisted, 3)}."
    if not found.lists and (unread := [name for name in files.names if name.lower().endswith(_UNREAD_VIDEOS)]):
        yield f"Videos in other containers are left out: {listing(unread, 3)}. Convert them to MP4."
