"""Datasets on the Hugging Face Hub, downloaded file by file into huggingface_hub's cache."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download

from cotrain.cache import cached, digest, from_array, to_array
from cotrain.datasets.storage import Folder
from cotrain.errors import CotrainError, brief
from cotrain.progress import tracked

FORMAT_TAGS = ("v3.0", "v2.1", "v2.0")
_INFO = "meta/info.json"


@dataclass(frozen=True)
class HubFolder(Folder):
    """One commit of a repository. `root` is its snapshot in the cache."""

    repository: str
    names: frozenset[str]

    @property
    def location(self) -> str:
        return f"hf://{self.repository}"

    def has(self, name: str) -> bool:
        return name in self.names

    def names_under(self, folder: str) -> list[str]:
        return sorted(name for name in self.names if name.startswith(f"{folder}/"))

    def fetch(self, names: Iterable[str]) -> None:
        absent = [name for name in dict.fromkeys(names) if name in self.names and not (self.root / name).exists()]
        if len(absent) <= 1:
            for name in absent:
                self._download(name)
            return
        pool = ThreadPoolExecutor(8)
        try:
            for _ in tracked(pool.map(self._download, absent), f"Downloading {self.location}", len(absent)):
                pass
        finally:
            pool.shutdown(cancel_futures=True)

    def _download(self, name: str) -> None:
        try:
            hf_hub_download(self.repository, name, repo_type="dataset", revision=self.root.name)
        except Exception as error:  # the HTTP library, and so its errors, changes with huggingface_hub's version
            raise _unreachable(self.repository, name, error) from error


def open_hub_folder(address: str, revision: str | None) -> HubFolder:
    """`address` is hf://owner/name, optionally ending in @revision."""
    match = re.fullmatch(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)/?(?:@(.+))?", address)
    if not match:
        raise CotrainError(f"{address}: not a hub address. Write hf://owner/name.")
    repository = match[1]
    if revision and match[2] and revision != match[2]:
        raise CotrainError(f"{address}: `revision` says {revision!r}. Name one revision only.")
    root = _snapshot(repository, revision or match[2])

    def listed() -> dict:
        try:
            names = HfApi().list_repo_files(repository, repo_type="dataset", revision=root.name)
        except Exception as error:
            raise _unreachable(repository, "the list of files", error) from error
        return {"files": to_array({"names": names})}

    # Without the list, an offline run could not tell a file that does not exist from one not yet downloaded.
    names = from_array(cached("hub", digest(repository, root.name), listed)["files"])["names"]
    return HubFolder(root, repository, frozenset(names))


def _snapshot(repository: str, revision: str | None) -> Path:
    """LeRobot publishes under a tag named after the format; `main` may hold another format, or unfinished work."""
    offline: Exception | None = None
    for candidate in [revision] if revision else FORMAT_TAGS:
        try:
            return Path(hf_hub_download(repository, _INFO, repo_type="dataset", revision=candidate)).parent.parent
        except errors.RevisionNotFoundError:
            continue
        except errors.LocalEntryNotFoundError as error:
            offline = error
        except Exception as error:
            raise _unreachable(repository, _INFO, error) from error
    if offline:
        raise _unreachable(repository, _INFO, offline) from offline
    if revision:
        raise CotrainError(f"hf://{repository}: has no revision {revision!r}. Name a tag, branch or commit of it.")
    raise CotrainError(
        f"hf://{repository}: has none of the format tags {', '.join(FORMAT_TAGS)}. "
        f"Choose a revision: `revision: main`, or hf://{repository}@main."
    )


def _unreachable(repository: str, what: str, error: Exception) -> CotrainError:
    cause = brief(error)
    return CotrainError(
        f"hf://{repository}: {what} is not in the cache and cannot be downloaded ({cause}). "
        "Check the name, the connection and HF_HUB_OFFLINE; for a private or gated dataset, set HF_TOKEN."
    )
