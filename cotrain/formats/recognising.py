"""Tell a dataset's format from its files, or say why it has none."""

from collections.abc import Iterable

from cotrain.errors import CotrainError, Outage, listing
from cotrain.formats.clips.files import is_video
from cotrain.formats.glancing import glance, glancing_once
from cotrain.formats.protocol import Format
from cotrain.formats.registry import known_formats
from cotrain.storage.file import File, Storage

# By the ends of their files' names.
_UNREAD = {
    "Zarr": (".zarray", ".zgroup", "zarr.json", ".zarr", ".zarr.zip"),
    "MCAP": (".mcap",),
}
_MOST_NEIGHBOURS = 200


@glancing_once()
def recognised(storage: Storage, file: str | None) -> type[Format]:
    """Of a folder, or of one file in it."""
    if file is not None:
        return _format_of_file(storage, file)
    format_, videos = _format_of(storage), known_formats()["videos"]
    if format_ and format_ is not videos:
        return format_
    neighbours = [] if format_ else storage.neighbours()[:_MOST_NEIGHBOURS]
    names = glance(storage)
    # Zarr's own files are hidden, so they are asked for by name. Videos may lie beside either.
    stores = [name for name in (".zgroup", ".zarray", "data/.zgroup") if storage.has(name)]
    _refuse_unread([storage.location.rpartition("/")[2], *stores, *names], storage.location)
    if format_:
        return format_
    near = [one.location for one in neighbours if _has_marker(one)] or _nested_datasets(storage, names)
    sought = "; ".join(f"no {one.sought()} ({name})" for name, one in known_formats().items())
    advice = "Give the folder that holds one of those, or set `format`."
    if any(map(is_video, names)):
        advice += " To read its videos and leave the rest, set `format: videos`."
    raise CotrainError(
        f"this is not a dataset in a known format: it has {sought}.",
        f"Did you mean {listing(near, 5)}?" if near else advice,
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
    if fitting := [one for one in formats if name.lower().endswith(one.suffixes)]:
        # Where a plug-in shares a suffix, it takes only the files in folders that it recognises.
        return next((one for one in fitting[:-1] if one.recognises(storage)), fitting[-1])
    _refuse_unread([name], file)
    suffixes = listing(suffix for one in formats for suffix in one.suffixes)
    raise CotrainError(
        "not a dataset folder, nor a file of a known format.",
        f"Give a folder, or a file that ends in one of: {suffixes}.",
        file=file,
    )


def _nested_datasets(storage: Storage, names: Iterable[str]) -> list[str]:
    markers = tuple(f"/{one.marker}" for one in known_formats().values() if one.marker)
    marked = [name for name in names if name.endswith(markers)]
    return [str(File(storage, name.removesuffix(end))) for name in marked for end in markers if name.endswith(end)]


def _has_marker(neighbour: Storage) -> bool:
    try:
        return any(one.marker and one.recognises(neighbour) for one in known_formats().values())
    except Outage:  # it would only have been a hint
        return False


def _refuse_unread(names: Iterable[str], where: object) -> None:
    parts = "/".join([*names, ""]).lower()
    for kind, ends in _UNREAD.items():
        if any(f"{end}/" in parts for end in ends):
            raise CotrainError(
                f"this is {kind}, which cotrain does not read. It reads {listing(known_formats())}.",
                "Convert it to one of those, or write a reader for it and give that to `register_format`.",
                file=where,
            )
