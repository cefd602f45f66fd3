"""Single requests to the Hugging Face Hub, with huggingface_hub's endpoint, token and connections.

Each raises `FileNotFoundError`, `Refused`, `Unreachable` or another `Failure` if trying again may help, and otherwise
a `CotrainError`. No message holds a URL, as that of a file is signed.
"""

import errno
import re
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    get_token,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from cotrain.errors import CotrainError, Outage, brief
from cotrain.limits import MIB
from cotrain.storage.base import FileInfo
from cotrain.storage.remote import Refused
from cotrain.storage.retry import Failure

Result = TypeVar("Result")

_TIMEOUT_S = 30  # of silence
_LONGEST_RATE_LIMIT_S = 600
_WORTH_LOCATING_BYTES = 16 * MIB  # such a file is read many times
_LOCATION_S = 600  # well within the life of a signed URL
_LOG_IN = "Check the name; for a private or gated dataset, get access, then run `hf auth login` or set HF_TOKEN"


class NoRevision(CotrainError):
    """The repository is there, and the tag, branch or commit is not."""


class Unreachable(Failure):
    """No answer came at all."""


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def repository_folder(repository: str) -> Path:
    """In huggingface_hub's cache. It holds `refs` and `snapshots`."""
    return Path(constants.HF_HUB_CACHE, f"datasets--{repository.replace('/', '--')}")


def commit_at(repository: str, revision: str, path: str) -> tuple[str, bool]:
    """The revision's commit, and whether it has this file. The Hub allows more of these than of calls to its API."""

    def ask() -> tuple[str | None, bool]:
        try:
            return get_hf_file_metadata(_url(repository, revision, path), timeout=_TIMEOUT_S).commit_hash, True
        except errors.EntryNotFoundError as error:
            return _response(error).headers.get("X-Repo-Commit"), False

    commit, has_file = _asked(ask, repository, "its commit")
    if not re.fullmatch(r"[0-9a-f]{40}", commit or ""):
        raise Failure("the answer names no commit, so it is not the Hub's", "Check HF_ENDPOINT and any proxy")
    return str(commit), has_file


def list_files(repository: str, commit: str, folder: str) -> list[tuple[str, FileInfo]]:
    """Paths from the repository's root. A file's version is its Git hash."""

    def ask() -> list[tuple[str, FileInfo]]:
        tree = HfApi(library_name="cotrain").list_repo_tree(
            repository, folder or None, recursive=True, revision=commit, repo_type="dataset"
        )
        return [(entry.path, FileInfo(entry.size, entry.blob_id)) for entry in tree if isinstance(entry, RepoFile)]

    return _asked(ask, repository, "the list of files")


def download(repository: str, commit: str, path: str) -> None:
    _asked(partial(hf_hub_download, repository, path, repo_type="dataset", revision=commit), repository, path)


def read_range(repository: str, commit: str, path: str, size: int, start: int, stop: int) -> bytes:
    def ask() -> bytes:
        url = own = _url(repository, commit, path)
        if size >= _WORTH_LOCATING_BYTES:
            url = _located(own, int(time.monotonic() // _LOCATION_S))
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            response = _request("GET", url, headers)
        except errors.HfHubHTTPError as error:
            if url == own or _response(error).status_code not in (401, 403, 404):
                raise
            _located.cache_clear()  # the signature has lapsed
            response = _request("GET", own, headers)
        if response.status_code != 206:  # a mirror may ignore the range
            return bytes(response.content[start:stop]) if len(response.content) == size else b""
        is_right = response.headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{size}"
        return bytes(response.content) if is_right else b""

    return _asked(ask, repository, path)


@lru_cache(maxsize=4096)
def _located(url: str, period: int) -> str:
    """Where the Hub redirects to. Reading there saves a round trip, and does not count against its rate limit."""
    return str(_request("HEAD", url).url)


def _url(repository: str, revision: str, path: str) -> str:
    return hf_hub_url(repository, path, repo_type="dataset", revision=revision)


def _request(method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    """Only the Hub itself gets the token. The HTTP library drops it on a redirect to another host."""
    is_the_hubs = urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]
    own = build_hf_headers(library_name="cotrain", token=None if is_the_hubs else False)
    response = get_session().request(method, url, headers=own | (headers or {}), timeout=_TIMEOUT_S)
    hf_raise_for_status(response)
    return response


def _asked(ask: Callable[[], Result], repository: str, what: str) -> Result:
    if is_offline():
        raise Outage(
            f"hf://{repository}: {what} is not in the cache, and HF_HUB_OFFLINE forbids asking the Hub.",
            "Run once with HF_HUB_OFFLINE unset, on a machine that has the same caches.",
        )
    try:
        return ask()
    except errors.HFValidationError as error:
        raise CotrainError(f"hf://{repository}: {brief(error)}", "Write hf://owner/name.") from None
    except Exception as error:  # noqa: BLE001 - the HTTP library, and so its errors, changes with the hub's version
        failure = _failure(error, repository)
    raise failure  # outside the handler, so that no traceback shows the library's error with its URL


def _failure(error: BaseException, repository: str) -> Exception:
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # its word for any failure
        error = error.__cause__
    if (response := _response(error)) is None:
        if type(error).__module__ == "builtins" and getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES):
            return Refused(f"huggingface_hub's cache: {_scrubbed(error)}", "Free some space, or set HF_HOME")
        kind = Unreachable if "Connect" in type(error).__name__ else Failure
        advice = "Check the connection, or set HF_HUB_OFFLINE=1 to use what has been downloaded"
        return kind(f"no whole answer from the Hub: {type(error).__name__}, {_scrubbed(error)}", advice)
    status, code = response.status_code, response.headers.get("X-Error-Code")
    answer = f"the Hub answers {status}" + (f", {_scrubbed(code)}" if code else "")
    if code == "RevisionNotFound":
        return NoRevision(f"hf://{repository}: has no such revision.", "Name a tag, branch or commit of it.")
    if code == "EntryNotFound":
        return FileNotFoundError(errno.ENOENT, answer)
    if status == 429:
        advice = "Set HF_TOKEN, as anonymous requests have a lower rate limit"
        return Failure(f"{answer}: its rate limit is reached", advice, _asked_wait_s(response.headers))
    if 400 <= status < 500 and status != 408:
        reason = response.headers.get("X-Error-Message")
        sent = "with" if get_token() else "without"
        return Refused(f"{answer}, {sent} a token" + (f": {_scrubbed(reason)}" if reason else ""), _LOG_IN)
    return Failure(answer, "Try again once the Hub has recovered")


def _asked_wait_s(headers: Any) -> int:
    window = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    named = window[1] if window else headers.get("Retry-After", "")
    return min(int(named), _LONGEST_RATE_LIMIT_S) if named.isdecimal() else 0


def _response(error: BaseException) -> Any:
    return getattr(error, "response", None)


def _scrubbed(text: object) -> str:
    """A library may quote a header that it refuses, or a URL."""
    plain = str(text).replace(token, "...") if (token := get_token()) else str(text)
    return brief(re.sub(r"Bearer .*|\S*(://|\?)\S+", "...", plain), 160).rstrip(".") or "no reason given"
