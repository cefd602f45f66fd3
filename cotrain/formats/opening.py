"""From a recipe's `path` to a dataset: find its storage, and recognise its format."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.formats.dataset import Dataset
from cotrain.formats.protocol import Format
from cotrain.formats.recognising import recognised
from cotrain.formats.registry import known_formats
from cotrain.recipe.loading import HUB_PREFIX
from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder
from cotrain.storage.patterns import matching_folders
from cotrain.storage.retrying import RETRY_S


def open_dataset(
    path: str,
    revision: str | None = None,
    choose: Callable[[np.ndarray], np.ndarray] = lambda ids: np.ones(len(ids), bool),
    retry_seconds: float = RETRY_S,
    *,
    format: str | None = None,
    fps: float | None = None,
    options: Mapping[str, Any] | None = None,
    rate: float | None = None,
) -> Dataset:
    """`choose` takes the numbers of all episodes and returns a mask of those to use."""
    opened = open_format(path, revision, retry_seconds, format=format, fps=fps, options=options, rate=rate)
    return Dataset(opened, choose)


def open_format(
    path: str,
    revision: str | None = None,
    retry_seconds: float = RETRY_S,
    *,
    format: str | None = None,
    fps: float | None = None,
    options: Mapping[str, Any] | None = None,
    rate: float | None = None,
) -> Format:
    if format is not None and format not in known_formats():
        raise CotrainError(f"there is no format {format!r}.", f"Choose from: {listing(known_formats())}.", file=path)
    storage, file = _storage(path, revision, retry_seconds, known_formats().get(format or ""))
    format_ = known_formats()[format] if format else recognised(storage, file)
    if file and not format_.suffixes:
        raise CotrainError(f"the format {format!r} reads a folder.", "Give the dataset's folder.", file=path)
    return format_.open(storage.opened(file or format_.marker or "."), fps, options or {}, file, rate)


def matching_datasets(pattern: str, retry_seconds: float, format: str | None = None) -> list[str] | None:
    """The paths that a glob stands for, or None if the text is a plain path.

    Files match only where the pattern ends in a format's suffix, so that `data/*` takes no stray table for a dataset.
    """
    if (folders := matching_folders(pattern, retry_seconds)) is None:
        return None
    if "**" in pattern:
        folders = _outermost_datasets(folders, retry_seconds, format)
    suffixes = tuple(suffix for one in known_formats().values() for suffix in one.suffixes)
    return sorted(folders + _matching_files(pattern, retry_seconds)) if pattern.lower().endswith(suffixes) else folders


def is_dataset(folder: str, retry_seconds: float = RETRY_S) -> bool:
    """Of a folder that is known to exist: whether it holds a format's marker."""
    storage = Folder(folder, retry_seconds, marker=".")
    return any(one.marker and one.recognises(storage) for one in known_formats().values())


def _outermost_datasets(folders: list[str], retry_seconds: float, format: str | None) -> list[str]:
    """Without a marker, the folders in a dataset look like datasets too, so its format has to be named."""
    format_ = known_formats().get(format or "")
    if format_ is None or format_.marker:
        return [folder for folder in folders if is_dataset(folder, retry_seconds)]
    found: set[Path] = set()
    for folder in map(Path, folders):
        if found.isdisjoint(folder.parents) and format_.recognises(Folder(str(folder), retry_seconds, marker=".")):
            found.add(folder)
    return sorted(map(str, found))


def _matching_files(pattern: str, retry_seconds: float) -> list[str]:
    parent, wanted = str(Path(pattern).parent), Path(pattern).name
    folders = matching_folders(parent, retry_seconds)
    found = []
    for folder in [parent] if folders is None else folders:
        storage = Folder(folder, retry_seconds)
        for name in storage.entries("") if storage.is_folder("") else ():
            if fnmatchcase(name, wanted) and not name.startswith(".") and not storage.is_folder(name):
                found.append(str(Path(folder, name)))
    return found


def _storage(
    path: str, revision: str | None, retry_seconds: float, named: type[Format] | None
) -> tuple[Storage, str | None]:
    """With the file's name, where the path is one file."""
    if path.startswith(HUB_PREFIX):
        from cotrain.storage.hub import open_hub_folder  # slow to import

        format_ = named or next(one for one in known_formats().values() if one.hub_tags)
        # Every repository has a .gitattributes.
        tags, marker = (format_.hub_tags, format_.marker) if format_.hub_tags else (["main"], ".gitattributes")
        return open_hub_folder(path, revision, tags=tags, marker=marker, retry_seconds=retry_seconds), None
    if "://" in path:
        raise CotrainError("only folders and hf://owner/name can be read.", "Download or mount the dataset.", file=path)
    whole = Path(path).absolute()
    folder = Folder(str(whole), retry_seconds)
    if not folder.is_folder("") and (parent := Folder(str(whole.parent), retry_seconds)).has(whole.name):
        return parent, whole.name
    return folder, None
