"""Captions in a small file for each video: beside it, or in a folder such as `metas` beside `videos`."""

from collections.abc import Iterable
from functools import lru_cache

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.clips.entries import wordings
from cotrain.formats.clips.sheet import TEXT_NAMES, Row, column_like, exactly, parse_json, read_text
from cotrain.storage.file import File

SIDECAR_BYTES = 16 * limits.MIB
TEXT_SUFFIXES = (".txt", ".caption")
_SORTING_FOLDERS = {"videos", "video", "clips", "metas", "captions", "prompts", "texts"}


class Sidecars:
    """The files that end in one of `suffixes`, by the video that each goes with."""

    def __init__(self, names: Iterable[str], suffixes: tuple[str, ...]) -> None:
        self._beside = {name.lower().rpartition(".")[0]: name for name in names if name.lower().endswith(suffixes)}
        self._apart: dict[str, str] | None = None

    def of(self, video: str) -> str | None:
        if not self._beside:
            return None
        path = video.lower()
        if found := self._beside.get(stem := path.rpartition(".")[0]) or self._beside.get(path):
            return found
        folder, slash, own = path.rpartition("/")
        if ".tar/" in path:  # in WebDataset, a sample's key ends at the first dot
            return self._beside.get(folder + slash + own.partition(".")[0])
        if self._apart is None:
            self._apart = {_unsorted(other): name for other, name in self._beside.items() if _is_among_texts(other)}
        return self._apart.get(_unsorted(stem))


def _is_among_texts(stem: str) -> bool:
    return not {"metas", "captions", "prompts", "texts"}.isdisjoint(stem.split("/")[:-1])


def _unsorted(stem: str) -> str:
    folder, _, own = stem.rpartition("/")
    return f"{_unsorted_folder(folder)}/{own}"


@lru_cache(maxsize=64)
def _unsorted_folder(folder: str) -> str:
    return "/".join(part for part in folder.split("/") if part not in _SORTING_FOLDERS)


def read_caption(file: File) -> str | None:
    return _text(file).strip() or None


def read_record(file: File) -> Row:
    record = parse_json(_text(file), file)
    return record if isinstance(record, dict) else {"caption": record}


def caption_in(record: Row, key: str | None, file: File) -> str | None:
    """The first wording under `key`, or under one of the usual names."""
    key = column_like(record, exactly(key) if key else TEXT_NAMES)
    if (texts := wordings(record.get(key or "\0"))) is None:
        raise DataFault(f"{key!r} is not text.", "Fix it, or set the option `text_column`.", file=file)
    return next(iter(texts), None)


def _text(file: File) -> str:
    try:
        return read_text(file, SIDECAR_BYTES)
    except CotrainError as error:
        if type(error) is not CotrainError:
            raise
        raise DataFault(error.cause, error.advice).about(file=error.file) from None  # too large
