"""From a recipe's `path` to a dataset: find its storage, and recognise its format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.errors import CotrainError, Outage, listing
from cotrain.formats.dataset import Dataset
from cotrain.formats.protocol import Format
from cotrain.formats.registry import known_formats
from cotrain.recipe.loading import HUB_PREFIX
from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder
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
) -> Dataset:
    """`choose` takes the numbers of all episodes and returns a mask of those to use."""
    storage = _storage(path, revision, retry_seconds)
    if format is not None and format not in known_formats():
        raise CotrainError(f"there is no format {format!r}.", f"Choose from: {listing(known_formats())}.", file=path)
    if format_ := known_formats()[format] if format else _format_of(storage):
        return Dataset(format_.open(storage.opened(format_.marker), fps, options or {}), choose)
    sought = listing(f"{one.marker} ({name})" for name, one in known_formats().items())
    near = [one.location for one in storage.neighbours() if _looks_like_dataset(one)]
    raise CotrainError(
        f"no {sought}, so this is not a dataset in a known format.",
        f"Did you mean {listing(near, 5)}?" if near else "Give the folder that holds that file.",
        file=storage.location,
    )


def is_dataset(folder: str, retry_seconds: float = RETRY_S) -> bool:
    """Of a folder that is known to exist."""
    return _format_of(Folder(folder, retry_seconds, marker=".")) is not None


def _looks_like_dataset(neighbour: Storage) -> bool:
    try:
        return _format_of(neighbour) is not None
    except Outage:  # it would only have been a hint
        return False


def _format_of(storage: Storage) -> type[Format] | None:
    return next((format_ for format_ in known_formats().values() if format_.recognises(storage)), None)


def _storage(path: str, revision: str | None, retry_seconds: float) -> Storage:
    if path.startswith(HUB_PREFIX):
        from cotrain.storage.hub import open_hub_folder  # slow to import

        format_ = next(one for one in known_formats().values() if one.hub_tags)
        return open_hub_folder(
            path, revision, tags=format_.hub_tags, marker=format_.marker, retry_seconds=retry_seconds
        )
    if "://" in path:
        raise CotrainError("only folders and hf://owner/name can be read.", "Download or mount the dataset.", file=path)
    return Folder(str(Path(path).absolute()), retry_seconds)
