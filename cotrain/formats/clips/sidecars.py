"""Captions in a small file for each video: beside it, or in a folder such as `metas` beside `videos`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.clips.entries import wordings
from cotrain.formats.clips.files import Files, is_video
from cotrain.formats.clips.sheet import TEXT_NAMES, Row, column_like, exactly
from cotrain.lazy import cached_property
from cotrain.storage.file import File
from cotrain.storage.json_files import parse_json, read_text

SIDECAR_BYTES = 16 * limits.MIB
TEXT_SUFFIXES = (".txt", ".caption")
_SAMPLES_LOOKED_AT = 4
_SORTING_FOLDERS = {"videos", "video", "clips", "metas", "captions", "prompts", "texts"}


class Sidecars:
    """The files that end in one of `suffixes`, by the video that each goes with."""

    def __init__(self, names: Sequence[str], suffixes: tuple[str, ...]) -> None:
        self._names, own = names, [name for name in names if name.lower().endswith(suffixes)]
        self._exact = _ByStem({name.rpartition(".")[0]: name for name in own})
        self._folded = _ByStem({name.lower().rpartition(".")[0]: name for name in own})

    def of(self, video: str) -> str | None:
        """In another letter case only if no other video has it, as ids such as YouTube's differ by case alone."""
        if found := self._exact.of(video):
            return found
        found = self._folded.of(video.lower())
        return found if found and found not in self._taken else None

    @cached_property
    def _taken(self) -> set[str | None]:
        return {self._exact.of(name) for name in self._names if is_video(name)}


def captioned_members(files: Files, videos: Sequence[str], key: str | None) -> list[str | None]:
    """For each video in a tar, the member with its caption, where a sample has several such as KEY.meta.json.

    Which ending that is, is learnt from the first few samples. Empty if they have none.
    """
    keys = {video: _sample_key(video) for video in videos if ".tar/" in video}
    if len(set(keys.values())) < len(keys):  # videos that share a key have captions under their whole names
        return []
    first = set(islice(keys.values(), _SAMPLES_LOOKED_AT))
    texts = [name for name in files.names if name.lower().endswith((*TEXT_SUFFIXES, ".json"))] if first else []
    for name in sorted((name for name in texts if _sample_key(name) in first), key=lambda name: name.endswith(".json")):
        file = files.file(name)
        with suppress(DataFault):
            if caption_in(read_record(file), key, file) if name.lower().endswith(".json") else not key:
                ending, known = name.removeprefix(_sample_key(name)), set(texts)
                members = (f"{keys.get(video)}{ending}" for video in videos)
                return [member if member in known else None for member in members]
    return []


def _sample_key(name: str) -> str:
    """In WebDataset, it ends at the first dot."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]


class _ByStem:
    def __init__(self, beside: dict[str, str]) -> None:
        self._beside = beside

    def of(self, path: str) -> str | None:
        if not self._beside:
            return None
        if found := self._beside.get(stem := path.rpartition(".")[0]) or self._beside.get(path):
            return found
        if ".tar/" in path:
            return self._beside.get(_sample_key(path))
        return self._apart.get(_unsorted(stem))

    @cached_property
    def _apart(self) -> dict[str, str]:
        return {_unsorted(stem): name for stem, name in self._beside.items() if _is_among_texts(stem)}


def _is_among_texts(stem: str) -> bool:
    return not {"metas", "captions", "prompts", "texts"}.isdisjoint(stem.lower().split("/")[:-1])


def _unsorted(stem: str) -> str:
    folder, _, own = stem.rpartition("/")
    return f"{_unsorted_folder(folder)}/{own}"


@lru_cache(maxsize=64)
def _unsorted_folder(folder: str) -> str:
    return "/".join(part for part in folder.split("/") if part.lower() not in _SORTING_FOLDERS)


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
