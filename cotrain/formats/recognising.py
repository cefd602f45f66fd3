"""Tell a dataset's format from its files, or say why it has none."""

from collections.abc import Iterable

from cotrain.errors import CotrainError, Outage, listing
from cotrain.formats.glancing import glance
from cotrain.formats.protocol import Format
from cotrain.formats.registry import known_formats
from cotrain.storage.file import Storage

# By the ends of their files' names.
_UNREAD = {
    "Zarr": (".zarray", ".zgroup", "zarr.json", ".zarr", ".zarr.zip"),
    "MCAP": (".mcap",),
}
_MOST_NEIGHBOURS = 200


def recognised(storage: Storage, file: str | None) -> type[Format]:
    """Of a folder, or of one file in it."""
    if file is not None:
        return _format_of_file(storage, file)
    if format_ := _format_of(storage):
        return format_
    neighbours = storage.neighbours()[:_MOST_NEIGHBOURS]
    names = list(glance(storage))
    # Zarr's own files are hidden, so they are asked for by name.
    stores = [name for name in (".zgroup", ".zarray", "data/.zgroup") if storage.has(name)]
    _refuse_unread([storage.location.rpartition("/")[2], *stores, *names], storage.location)
    near = [one.location for one in neighbours if _has_marker(one)] or _nested_datasets(storage, names)
    sought = "; ".join(f"no {one.sought()} ({name})" for name, one in known_formats().items())
    raise CotrainError(
        f"this is not a dataset in a known format: it has {sought}.",
        f"Did you mean {listing(near, 5)}?" if near else "Give the folder that holds one of those, or set `format`.",
        file=storage.location,
    )


def _format_of(storage: Storage) -> type[Format] | None:
    for format_ in known_formats().values():
        # The files of the datasets in a folder do not make it one.
        if format_.recognises(storage) and (format_.marker or not _nested_datasets(storage, glance(storage))):
            return format_
    return None


def _format_of_file(storage: Storage, name: str) -> type[Format]:
    file, formats = storage.file(name), known_formats().values()
    for marker in (one.marker for one in formats if one.marker and str(file).endswith(f"/{one.marker}")):
        raise CotrainError("a part of a dataset.", f"Give its folder, {str(file).removesuffix(marker)}.", file=file)
    _refuse_unread([name], file)
    if format_ := next((one for one in formats if name.lower().endswith(one.suffixes)), None):
        return format_
    suffixes = listing(suffix for one in formats for suffix in one.suffixes)
    raise CotrainError(
        "not a dataset folder, nor a file of a known format.",
        f"Give a folder, or a file that ends in one of: {suffixes}.",
        file=file,
    )


def _nested_datasets(storage: Storage, names: Iterable[str]) -> list[str]:
    markers = [f"/{one.marker}" for one in known_formats().values() if one.marker]
    return [str(storage.file(name.removesuffix(end))) for name in names for end in markers if name.endswith(end)]


def _has_marker(neighbour: Storage) -> bool:
    try:
        return any(one.marker and one.recognises(neighbour) for one in known_formats().values())
    except Outage:  # it would only have been a hint
        return False


def _refuse_unread(names: Iterable[str], where: object) -> None:
    parts = {part for name in names for part in name.lower().split("/")}
    for kind, ends in _UNREAD.items():
        if any(part.endswith(ends) for part in parts):
            raise CotrainError(
                f"this is {kind}, which cotrain does not read. It reads {listing(known_formats())}.",
                "Convert it to one of those, or write a reader for it and give that to `register_format`.",
                file=where,
            )
