"""The clips of a video folder, their captions and their fields."""

import json
from collections.abc import Sequence
from typing import Any

from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.clips.cataloguing import catalogue_of
from cotrain.formats.clips.entries import clip_rows
from cotrain.formats.clips.fields import field_name, field_values
from cotrain.formats.clips.files import COMPRESSED_TARS, Files
from cotrain.formats.clips.lists import read_list
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Row
from cotrain.formats.clips.sidecars import TEXT_SUFFIXES, caption_in, read_caption, read_record
from cotrain.lazy import cached_property
from cotrain.progress import tracked
from cotrain.spacing import evenly
from cotrain.storage.file import LfsPointer, Storage

_RECORDS_LOOKED_AT = 16


class Collection:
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
