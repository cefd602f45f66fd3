"""Datasets on the Hugging Face Hub, downloaded file by file into huggingface_hub's cache."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download

from cotrain.cache import cached, digest, from_array, to_array
from cotrain.errors import CotrainError, brief
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.file import File, Storage
from cotrain.storage.folder import Folder

_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class HubFolder(Folder):
    """One commit of a repository. `root` is its snapshot in the cache."""

    repository: str
    listed: frozenset[str]

    @property
    def location(self) -> str:
        return f"hf://{self.repository}"

    def has(self, name: str) -> bool:
        return name in self.listed

    def names(self, folder: str = "") -> list[str]:
        return sorted(name for name in self.listed if not folder or name.startswith(f"{folder}/"))

    def file(self, name: str) -> File:
        """The downloaded copy, so that a worker needs neither the hub nor the list of files."""
        if self._is_to_download(name):
            self._download(name)
        return Folder(self.root).file(name)

    def fetch(self, names: Iterable[str]) -> None:
        absent = list(filter(self._is_to_download, dict.fromkeys(names)))
        downloads = map_ahead(self._download, absent, _DOWNLOADS_AT_ONCE)
        for _ in tracked(downloads, f"Downloading {self.location}", len(absent)):
            pass

    def neighbours(self) -> list[Storage]:
        return []

    def _is_to_download(self, name: str) -> bool:
        return name in self.listed and not Path(self.root, name).exists()

    def _download(self, name: str) -> None:
        try:
            hf_hub_download(self.repository, name, repo_type="dataset", revision=Path(self.root).name)
        except Exception as error:  # the HTTP library, and so its errors, changes with huggingface_hub's version
            raise _unreachable(self.repository, name, error) from error


def open_hub_folder(address: str, revision: str | None, *, tags: Sequence[str], marker: str) -> HubFolder:
    """`address` is hf://owner/name, optionally ending in @revision.

    With no revision it is the first of `tags` that exists. `marker` is a small file that the repository must hold.
    """
    match = re.fullmatch(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)/?(?:@(.+))?", address)
    if not match:
        raise CotrainError(f"{address}: not a hub address.", "Write hf://owner/name.")
    repository = match[1]
    if revision and match[2] and revision != match[2]:
        raise CotrainError(f"{address}: `revision` says {revision!r}.", "Name one revision only.")
    root = _snapshot(repository, revision or match[2], tags, marker)

    def listed() -> dict:
        try:
            names = HfApi().list_repo_files(repository, repo_type="dataset", revision=root.name)
        except Exception as error:
            raise _unreachable(repository, "the list of files", error) from error
        return {"files": to_array({"names": names})}

    # Without the list, an offline run could not tell a file that does not exist from one not yet downloaded.
    names = from_array(cached("hub", digest(repository, root.name), listed)["files"])["names"]
    return HubFolder(str(root), repository, frozenset(names))


def _snapshot(repository: str, revision: str | None, tags: Sequence[str], marker: str) -> Path:
    offline: Exception | None = None
    for candidate in [revision] if revision else tags:
        try:
            path = Path(hf_hub_download(repository, marker, repo_type="dataset", revision=candidate))
            return path.parents[marker.count("/")]
        except errors.RevisionNotFoundError:
            continue
        except errors.LocalEntryNotFoundError as error:
            offline = error
        except Exception as error:
            raise _unreachable(repository, marker, error) from error
    if offline:
        raise _unreachable(repository, marker, offline) from offline
    if revision:
        raise CotrainError(f"hf://{repository}: has no revision {revision!r}.", "Name a tag, branch or commit of it.")
    raise CotrainError(
        f"hf://{repository}: has none of the format tags {', '.join(tags)}.",
        f"Choose a revision: `revision: main`, or hf://{repository}@main.",
    )


def _unreachable(repository: str, what: str, error: Exception) -> CotrainError:
    cause = brief(error)
    return CotrainError(
        f"hf://{repository}: {what} is not in the cache and cannot be downloaded ({cause}).",
        "Check the name, the connection and HF_HUB_OFFLINE; for a private or gated dataset, set HF_TOKEN.",
    )
