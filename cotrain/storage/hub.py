"""Datasets on the Hugging Face Hub, downloaded file by file into huggingface_hub's cache."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from cotrain.cache import cached, digest, from_array, to_array
from cotrain.errors import CotrainError, Outage, brief
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.changes import Identity
from cotrain.storage.file import File, Storage
from cotrain.storage.folder import Folder
from cotrain.storage.retrying import patiently

Result = TypeVar("Result")

_DOWNLOADS_AT_ONCE = 8
_REFUSALS = (400, 401, 403, 404)


class _Snapshot(Folder):
    def identify(self, name: str) -> Identity:
        """A commit's files never change, whenever they were downloaded."""
        return super().identify(name)._replace(changed_ns=0)


@dataclass(frozen=True, kw_only=True)
class HubFolder(Folder):
    """One commit of a repository. `root` is its snapshot in the cache."""

    repository: str
    listed: frozenset[str]

    @property
    def location(self) -> str:
        return f"hf://{self.repository}"

    def opened(self, marker: str) -> Self:
        return self

    def has(self, name: str) -> bool:
        return name in self.listed

    def names(self, folder: str = "") -> list[str]:
        return sorted(name for name in self.listed if not folder or name.startswith(f"{folder}/"))

    def file(self, name: str) -> File:
        """The downloaded copy, so that a worker needs neither the hub nor the list of files."""
        if self._is_to_download(name):
            self._download(name)
        return _Snapshot(self.root, self.retry_seconds, self.marker, mounts=()).file(name)

    def fetch(self, names: Iterable[str]) -> None:
        absent = list(filter(self._is_to_download, dict.fromkeys(names)))
        downloads = map_ahead(self._download, absent, _DOWNLOADS_AT_ONCE)
        for _ in tracked(downloads, f"Downloading {self.location}", len(absent)):
            pass

    def neighbours(self) -> list[Storage]:
        return []

    def _is_to_download(self, name: str) -> bool:
        return name in self.listed and self._status(name, follow_links=True) is None

    def _download(self, name: str) -> None:
        download = partial(hf_hub_download, self.repository, name, repo_type="dataset", revision=Path(self.root).name)
        _from_hub(download, self.repository, name, self.retry_seconds)


def open_hub_folder(
    address: str, revision: str | None, *, tags: Sequence[str], marker: str, retry_seconds: float
) -> HubFolder:
    """`address` is hf://owner/name, optionally ending in @revision.

    With no revision it is the first of `tags` that exists. `marker` is a small file that the repository must hold.
    """
    match = re.fullmatch(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)/?(?:@(.+))?", address)
    if not match:
        raise CotrainError(f"{address}: not a hub address.", "Write hf://owner/name.")
    repository = match[1]
    if revision and match[2] and revision != match[2]:
        raise CotrainError(f"{address}: `revision` says {revision!r}.", "Name one revision only.")
    root = _from_hub(
        partial(_snapshot, repository, revision or match[2], tags, marker), repository, marker, retry_seconds
    )

    def listed() -> dict:
        ask = partial(HfApi().list_repo_files, repository, repo_type="dataset", revision=root.name)
        return {"files": to_array({"names": _from_hub(ask, repository, "the list of files", retry_seconds)})}

    # Without the list, an offline run could not tell a file that does not exist from one not yet downloaded.
    names = from_array(cached("hub", digest(repository, root.name), listed)["files"])["names"]
    return HubFolder(str(root), retry_seconds, marker, repository=repository, listed=frozenset(names))


def _snapshot(repository: str, revision: str | None, tags: Sequence[str], marker: str) -> Path:
    failure: Exception | None = None
    for candidate in [revision] if revision else tags:
        try:
            # After a failure only the cache counts, or a passing one would choose an older tag.
            path = hf_hub_download(
                repository, marker, repo_type="dataset", revision=candidate, local_files_only=bool(failure)
            )
            return Path(path).parents[marker.count("/")]
        except errors.RevisionNotFoundError:
            continue
        except errors.LocalEntryNotFoundError as error:
            failure = failure or error
    if failure:
        raise failure
    if revision:
        raise CotrainError(f"hf://{repository}: has no revision {revision!r}.", "Name a tag, branch or commit of it.")
    raise CotrainError(
        f"hf://{repository}: has none of the format tags {', '.join(tags)}.",
        f"Choose a revision: `revision: main`, or hf://{repository}@main.",
    )


def _from_hub(ask: Callable[[], Result], repository: str, what: str, retry_seconds: float) -> Result:
    """The hub's refusals are final. A lost connection, a server's error and a rate limit are waited out."""

    def once() -> Result:
        try:
            return ask()
        except CotrainError:
            raise
        except Exception as error:  # the HTTP library, and so its errors, changes with huggingface_hub's version
            status = getattr(getattr(error, "response", None), "status_code", None)
            if not (constants.HF_HUB_OFFLINE or status in _REFUSALS or isinstance(error, errors.HFValidationError)):
                raise OSError(brief(error.__cause__ or error)) from error
            raise Outage(
                f"hf://{repository}: {what} is not in the cache and cannot be downloaded ({brief(error)}).",
                "Check the name, the connection and HF_HUB_OFFLINE; for a private or gated dataset, set HF_TOKEN.",
            ) from error

    return patiently(once, f"hf://{repository}, {what}", lambda _: retry_seconds)
