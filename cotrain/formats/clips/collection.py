"""The clips of a video folder, and their captions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from cotrain.cache import cached, digest, from_array, to_array
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.clips.catalogue import Entry
from cotrain.formats.clips.entries import entries_of, text_columns
from cotrain.formats.clips.fields import field_name, field_values
from cotrain.formats.clips.files import COMPRESSED_TARS, VIDEO_SUFFIXES, Files, in_natural_order, is_video
from cotrain.formats.clips.finding import find_lists
from cotrain.formats.clips.lists import read_list
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Row
from cotrain.formats.clips.sidecars import TEXT_SUFFIXES, Sidecars, caption_in, read_caption, read_record
from cotrain.progress import tracked
from cotrain.spacing import evenly
from cotrain.storage.file import LfsPointer, Storage

_RECORDS_LOOKED_AT = 16


class Collection:
    """A clip's number is its position in `entries`: the list's order, or else that of the files' names."""

    def __init__(self, storage: Storage, file: str | None, options: ClipOptions) -> None:
        is_tar = file is not None and file.lower().endswith((".tar", *COMPRESSED_TARS))
        self.files, self._options = Files(storage, file if is_tar else None), options
        named = options.list or (None if is_tar else file)
        is_sought = not named and not is_tar and options.list is None
        self.sheets, refusal = find_lists(self.files, options) if is_sought else ([], None)
        if named:
            self.sheets = [read_list(storage, named, options)]
        if self.sheets:
            self.entries = [entry for sheet in self.sheets for entry in entries_of(sheet, self.files, options)]
        else:
            self.entries = list(map(Entry, in_natural_order(self.files.videos)))
        self._check(refusal, str(storage.file(file)) if file else storage.location)
        self.notes = list(self._notes(refusal, is_sought=is_sought))

    @cached_property
    def sidecars(self) -> list[str | None]:
        """For each clip, the file that holds its caption. Empty where the list does, or no file."""
        options = self._options
        if options.text_column is False or any(text_columns(sheet, options) for sheet in self.sheets):
            return []
        texts = Sidecars([] if options.text_column else self.files.names, TEXT_SUFFIXES)
        found = [texts.of(entry.video) or self._records.of(entry.video) for entry in self.entries]
        return found if any(found) else []

    @cached_property
    def wordings(self) -> int:
        """The most that a caption has."""
        if not self.sidecars:
            return max(len(entry.captions) for entry in self.entries)
        names = list(filter(None, self.sidecars))
        if any(name.lower().endswith(TEXT_SUFFIXES) for name in names):
            return 1
        key, records = self._options.text_column or None, self._some_records
        for name, record in records.items():
            with suppress(DataFault):  # indexing meets it again
                if caption_in(record, key, self.files.file(name)):
                    return 1
        if key:
            keys = listing(dict.fromkeys(one for record in records.values() for one in record))
            raise CotrainError(
                f"it has no text under {key!r}.",
                f"Set `text_column` to one of: {keys}.",
                file=self.files.file(names[0]),
            )
        return 0

    def captions(self, clip: int) -> Sequence[str | None]:
        if not (name := self.sidecars and self.sidecars[clip]):
            return self.entries[clip].captions
        file = self.files.file(name)
        if name.lower().endswith(TEXT_SUFFIXES):
            return [read_caption(file)]
        return [caption_in(read_record(file), self._options.text_column or None, file)]

    def captions_key(self, clips: Sequence[int]) -> str:
        if not self.sidecars:
            return digest([self.entries[clip].captions for clip in clips])
        self.files.storage.fetch(names := [name for clip in clips if (name := self.sidecars[clip])])
        return self.files.versions(names)

    def field_names(self) -> list[str]:
        columns = [sheet.columns for sheet in self.sheets] or self._some_records.values()
        return list(dict.fromkeys(["path", *(field_name(column) for some in columns for column in some)]))

    def field(self, name: str) -> list[Any]:
        """For each clip: a cell of its row, or else of its JSON file."""
        if name == "path":
            return [entry.video for entry in self.entries]
        if not self.sheets:
            return self._recorded(name)
        values = []
        for _, group in groupby(self.entries, lambda entry: id(entry.sheet)):
            entries = list(group)
            sheet = entries[0].sheet
            assert sheet is not None
            column = next((column for column in sheet.columns if field_name(column) == name), "\0")
            cells = [sheet.rows[entry.row].get(column) for entry in entries]
            values += field_values(cells) if sheet.separator else cells
        return values

    @cached_property
    def _records(self) -> Sidecars:
        return Sidecars(self.files.names, (".json",))

    @cached_property
    def _some_records(self) -> dict[str, Row]:
        names = [name for entry in self.entries if (name := self._records.of(entry.video))]
        return {names[at]: self._record(names[at]) for at in evenly(len(names), _RECORDS_LOOKED_AT)} if names else {}

    def _record(self, name: str | None) -> Row:
        try:
            return read_record(self.files.file(name)) if name else {}
        except LfsPointer:
            raise
        except DataFault:  # a file that cannot be read has no fields
            return {}

    def _recorded(self, field: str) -> list[Any]:
        names = [self._records.of(entry.video) for entry in self.entries]

        def read() -> dict:
            records = map(self._record, tracked(names, f"Reading {field}", len(names)))
            values = [{field_name(key): value for key, value in record.items()}.get(field) for record in records]
            return {"values": to_array({"values": values})}

        key = digest(self.files.storage.location, field, names, self.files.versions(filter(None, names)))
        return list(from_array(cached("fields", key, read)["values"])["values"])

    def _notes(self, refusal: CotrainError | None, *, is_sought: bool) -> Iterator[str]:
        if refusal:
            yield f"This is not taken for a list of clips: {refusal.cause}"
        if self.sheets and (pictures := sum(len(sheet.rows) for sheet in self.sheets) - len(self.entries)):
            yield f"{pictures} row(s) of the list name pictures, and are left out."
        if self.sheets and is_sought:
            listed = {entry.video for entry in self.entries}
            if unlisted := [name for name in self.files.loose if name not in listed and is_video(name)]:
                lists = listing((sheet.file.name for sheet in self.sheets), 3)
                yield f"Videos that are not in {lists} are left out: {listing(unlisted, 3)}."

    def _check(self, refusal: CotrainError | None, location: str) -> None:
        if not self.entries:
            if self.sheets:
                raise CotrainError("it lists no video.", "Add a row for each clip.", file=self.sheets[0].file)
            self.files.refuse_compressed()
            advice = f"Their names must end in one of: {listing(VIDEO_SUFFIXES)}."
            raise refusal or CotrainError("it holds no video files.", advice, file=location)
        if self._options.text_column is False or self.sidecars:
            return
        if refusal:
            raise refusal.about(advice=f"{refusal.advice} If it is no list of clips, set the option `list: false`.")
        for sheet in self.sheets:
            if len(sheet.columns) > 1 and not text_columns(sheet, self._options):
                raise CotrainError(
                    f"none of its columns ({listing(sheet.columns)}) is known to hold captions.",
                    "Name one with the option `text_column`, or set that to false.",
                    file=sheet.file,
                )
