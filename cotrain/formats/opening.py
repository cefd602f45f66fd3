"""From a recipe's `path` to a dataset: find its storage, and recognise its format."""

import glob
import re
from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.formats.dataset import Dataset
from cotrain.formats.protocol import Format
from cotrain.formats.recognising import recognised
from cotrain.formats.registry import known_formats
from cotrain.formats.rlds.features import FEATURES
from cotrain.parallel import map_ahead
from cotrain.recipe.loading import HUB_PREFIX
from cotrain.storage.addresses import is_remote, object_store_at, split
from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder
from cotrain.storage.patterns import matching_files, matching_folders
from cotrain.storage.retrying import RETRY_S

_FOLDERS_AT_ONCE = 16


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
    format_ = known_formats()[format] if format else recognised(storage, file)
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
        from cotrain.formats.on_the_hub import matches_on_the_hub  # slow to import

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
        from cotrain.formats.on_the_hub import storage_on_the_hub  # slow to import

        return storage_on_the_hub(path, revision, retry_seconds, named, stream=stream)
    if is_remote(path):
        return _remote_storage(path, retry_seconds)
    whole = Path(path).absolute()
    folder = Folder(str(whole), retry_seconds)
    if not folder.is_folder("") and (parent := Folder(str(whole.parent), retry_seconds)).has(whole.name):
        return parent, whole.name
    return folder, None
