"""The formats that cotrain knows, and from a recipe's `path` to a dataset in one of them."""

import glob
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib.metadata import entry_points
from itertools import compress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import numpy as np

from cotrain.errors import CotrainError, Outage, brief, listing
from cotrain.formats.base import Format
from cotrain.formats.clips.files import is_video
from cotrain.formats.reader import Dataset
from cotrain.formats.rlds.features import FEATURES
from cotrain.formats.walk import first_names, listing_once
from cotrain.parallel import map_ahead
from cotrain.recipe.loading import HUB_PREFIX
from cotrain.storage.addresses import is_remote, matching_files, matching_folders, object_store_at, split
from cotrain.storage.base import File, Storage
from cotrain.storage.local import Folder
from cotrain.storage.retry import RETRY_S

FormatClass = TypeVar("FormatClass", bound=type[Format])

ENTRY_POINTS = "cotrain.formats"
# In the order in which they are tried. Video comes last, as the others' folders hold videos too.
_BUILT_IN = {
    "lerobot": "cotrain.formats.lerobot.format:LeRobot",
    "rlds": "cotrain.formats.rlds.format:Rlds",
    "hdf5": "cotrain.formats.hdf5.format:Hdf5",
    "zarr": "cotrain.formats.replay_buffer:ReplayBuffer",
    "videos": "cotrain.formats.clips.format:Videos",
}
_REGISTERED: dict[str, type[Format]] = {}

# By the ends of their files' names.
_UNREAD = {
    "Zarr of another layout than a replay buffer": (".zarray", ".zgroup", "zarr.json", ".zarr"),
    "MCAP": (".mcap",),
}
_MOST_NEIGHBOURS = 200

_FOLDERS_AT_ONCE = 16


def register_format(name: str) -> Callable[[FormatClass], FormatClass]:
    """A class decorator, after which any folder that the format recognises can be a recipe's `path`."""

    def register(format_: FormatClass) -> FormatClass:
        _check(name, format_)
        _REGISTERED[name] = format_
        return format_

    return register


def known_formats() -> dict[str, type[Format]]:
    """In the order in which they are tried: the users' own, and then the built-in ones."""
    _register_installed()
    return {**_REGISTERED, **_built_in()}


def _built_in() -> dict[str, type[Format]]:
    return {name: resolve_name(address) for name, address in _BUILT_IN.items()}  # late, as a run needs only its own


@cache
def _register_installed() -> None:
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            format_ = entry.load()
        except Exception as error:  # another package's code can raise anything
            raise CotrainError(
                f"The format {entry.name!r} ({entry.value}) cannot be loaded: {type(error).__name__}: {brief(error)}.",
                f"Mend or uninstall {entry.dist.name if entry.dist else 'its package'}.",
            ) from error
        register_format(entry.name)(format_)


def _check(name: str, format_: object) -> None:
    if not (isinstance(format_, type) and issubclass(format_, Format)):
        raise CotrainError(f"The format {name!r} is {format_!r}.", "Give a subclass of cotrain.formats.Format.")
    known = {**_REGISTERED, **_built_in()}.get(name, format_)
    # A class may register again, as when a notebook cell is rerun.
    if (known.__module__, known.__qualname__) != (format_.__module__, format_.__qualname__):
        raise CotrainError(
            f"The format {name!r} is already {known.__module__}.{known.__name__}.", "Choose another name."
        )
    if not isinstance(format_.suffixes, tuple):
        raise CotrainError(f"The format {name!r} has `suffixes` that are no tuple.", 'Write them as (".npz",).')
    if not (format_.marker or format_.suffixes):
        raise CotrainError(
            f"The format {name!r} has no `marker`.",
            "Set it to the name of a file that each of its datasets has, or set `suffixes`.",
        )


@listing_once()
def detect_format(storage: Storage, file: str | None) -> type[Format]:
    """Of a folder, or of one file in it."""
    if file is not None:
        return _format_of_file(storage, file)
    format_, videos = _format_of(storage), known_formats()["videos"]
    if format_ and format_ is not videos:
        return format_
    neighbours = [] if format_ else storage.neighbours()[:_MOST_NEIGHBOURS]
    names = first_names(storage)
    # Zarr's own files are hidden, so they are asked for by name. Videos may lie beside either.
    stores = [name for name in (".zgroup", ".zarray", "data/.zgroup") if storage.has(name)]
    _refuse_unread([storage.location.rpartition("/")[2], *stores, *names], storage.location)
    if format_:
        return format_
    near = [one.location for one in neighbours if _is_marked_neighbour(one)] or _nested_datasets(storage, names)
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
        if format_.recognises(storage) and (format_.marker or not _nested_datasets(storage, first_names(storage))):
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


def _is_marked_neighbour(neighbour: Storage) -> bool:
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


def open_dataset(path: str, revision: str | None = None, **settings: Any) -> Dataset:
    """With all its episodes. The settings are those of `open_format`."""
    dataset = Dataset(open_format(path, revision, **settings), lambda ids: np.ones(len(ids), bool))
    dataset.schema  # noqa: B018 - so that what cannot be opened is refused now
    return dataset


def open_format(
    path: str,
    revision: str | None = None,
    retry_seconds: float = RETRY_S,
    *,
    stream: bool = False,
    format: str | None = None,
    fps: float | None = None,
    options: Mapping[str, Any] | None = None,
    rate: float | None = None,
) -> Format:
    if format is not None and format not in known_formats():
        raise CotrainError(f"there is no format {format!r}.", f"Choose from: {listing(known_formats())}.", file=path)
    storage, file = _storage(path, revision, retry_seconds, known_formats().get(format or ""), stream=stream)
    if not file and (version := _only_version(storage)):
        storage, _ = _storage(_below(path, version), revision, retry_seconds, None, stream=stream)
    format_ = known_formats()[format] if format else detect_format(storage, file)
    if file and not format_.suffixes:
        raise CotrainError(f"the format {format!r} reads a folder.", "Give the dataset's folder.", file=path)
    return format_.open(storage.opened(file or format_.marker or "."), fps, options or {}, file, rate)


def _only_version(storage: Storage) -> str | None:
    """The folder such as 1.0.0 in which TFDS keeps a dataset, if there is just one."""
    if _has_marker(storage) or (isinstance(storage, Folder) and not storage.is_folder("")):
        return None
    tops = storage.entries("") if isinstance(storage, Folder) else {name.partition("/")[0] for name in storage.names()}
    versions = [top for top in tops if re.fullmatch(r"\d+\.\d+\.\d+", top) and storage.has(f"{top}/{FEATURES}")]
    return versions[0] if len(versions) == 1 else None


def _below(path: str, folder: str) -> str:
    """On the Hub, an address may end in its revision."""
    base, at, revision = path.partition("@") if re.fullmatch(r"hf://[^@]*@[^/]*", path) else (path, "", "")
    return f"{base.rstrip('/')}/{folder}{at}{revision}"


def matching_datasets(
    pattern: str, retry_seconds: float, format: str | None = None, revision: str | None = None
) -> list[str] | None:
    """The paths that a glob stands for, or None if the text is a plain path.

    Files match only where the pattern ends in a format's suffix, so that `data/*` takes no stray table for a dataset.
    """
    if pattern.startswith(HUB_PREFIX):
        from cotrain.formats.hub import matches_on_the_hub  # slow to import

        return matches_on_the_hub(pattern, revision, retry_seconds, known_formats().get(format or ""))
    if (folders := matching_folders(pattern, retry_seconds)) is None:
        return None
    if "**" in pattern:
        folders = _outermost_datasets(folders, retry_seconds, format)
    return sorted(folders + (_matching_files(pattern, retry_seconds) if pattern.lower().endswith(_suffixes()) else []))


def _outermost_datasets(folders: list[str], retry_seconds: float, format: str | None) -> list[str]:
    """Without a marker, the folders in a dataset look like datasets too, so its format has to be named."""
    format_ = known_formats().get(format or "")
    if format_ is None or format_.marker:
        marked = map_ahead(lambda folder: _has_marker(_existing(folder, retry_seconds)), folders, _FOLDERS_AT_ONCE)
        return list(compress(folders, marked))
    found: set[str] = set()
    for folder in folders:
        above = (folder[:at] for at, character in enumerate(folder) if character == "/")
        if found.isdisjoint(above) and format_.recognises(_existing(folder, retry_seconds)):
            found.add(folder)
    return sorted(found)


def _has_marker(storage: Storage) -> bool:
    return any(one.marker and one.recognises(storage) for one in known_formats().values())


def _existing(folder: str, retry_seconds: float) -> Storage:
    if is_remote(folder):
        return object_store_at(folder, retry_seconds).held()
    return Folder(folder, retry_seconds, marker=".")


def _matching_files(pattern: str, retry_seconds: float) -> list[str]:
    parent, wanted = split(pattern if is_remote(pattern) else str(Path(pattern).absolute()))
    folders = matching_folders(parent, retry_seconds)
    return [
        f"{folder.rstrip('/')}/{name}"
        for folder in ([parent] if folders is None else folders)
        for name in matching_files(folder, wanted, retry_seconds)
        if not name.startswith(".")
    ]


def _suffixes() -> tuple[str, ...]:
    return tuple(suffix for one in known_formats().values() for suffix in one.suffixes)


def _remote_storage(address: str, retry_seconds: float) -> tuple[Storage, str | None]:
    """A folder is listed once, which gives every file's version. One file is only looked up."""
    whole, (folder, name) = object_store_at(address, retry_seconds), split(address)
    is_in_a_folder = not folder.endswith("://") or "::" in address
    parent = object_store_at(folder, retry_seconds).held() if is_in_a_folder else None
    if parent and name.lower().endswith(_suffixes()) and parent.has(name):
        return parent, name
    if not (listed := whole.listed()).is_empty:
        return listed, None
    if parent and parent.has(name):
        return parent, name
    is_pattern = "::" in address and glob.has_magic(address)
    advice = (
        "A chain with `::` takes no pattern, so list each one." if is_pattern else "Check it; the letters' case counts."
    )
    raise CotrainError("there is nothing at this address.", advice, file=address)


def _storage(
    path: str, revision: str | None, retry_seconds: float, named: type[Format] | None, *, stream: bool
) -> tuple[Storage, str | None]:
    """With the file's name, where the path is one file."""
    if path.startswith(HUB_PREFIX):
        from cotrain.formats.hub import storage_on_the_hub  # slow to import

        return storage_on_the_hub(path, revision, retry_seconds, named, stream=stream)
    if is_remote(path):
        return _remote_storage(path, retry_seconds)
    whole = Path(path).absolute()
    folder = Folder(str(whole), retry_seconds)
    if not folder.is_folder("") and (parent := Folder(str(whole.parent), retry_seconds)).has(whole.name):
        return parent, whole.name
    return folder, None
