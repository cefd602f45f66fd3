"""The episodes that a recipe's lists name, and those that its validation fraction holds out."""

import glob
import re
import zlib
from contextlib import suppress

import numpy as np

from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.formats.protocol import Format
from cotrain.mixture.entries import ResolvedEntry
from cotrain.recipe.mixture import Episodes, Validation, is_run
from cotrain.sampling.shuffling import golden_fraction
from cotrain.storage.addresses import split, storage_at
from cotrain.storage.patterns import matching_files

_LIST_KEYS = ("episodes", "exclude_episodes", "validation_episodes")
_LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?=(\.\w+)?$)")


def chosen_episodes(entry: ResolvedEntry, format_: Format, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`, which are the numbers of all listed episodes."""
    wanted = np.ones(len(ids), bool) if entry.episodes is None else _required(entry, "episodes", format_, ids)
    own = () if isinstance(entry.exclude_episodes, str) or entry.is_match else entry.exclude_episodes
    if empty_runs := [item for item in own if is_run(item) and not _among((item,), ids).any()]:
        raise CotrainError(
            f"{entry.path}: `exclude_episodes` names {listing(empty_runs, 8)}, where it has no episode.",
            "Fix the list.",
        )
    return wanted & ~_among(_numbered(entry, "exclude_episodes", format_), ids)


def held_out_episodes(
    entry: ResolvedEntry, validation: Validation, format_: Format, ids: np.ndarray, *, by_name: bool
) -> np.ndarray:
    """bool, like `ids`. An episode's draw depends on its own name or number alone, so adding episodes moves none."""
    if entry.validation_episodes is not None:
        return _required(entry, "validation_episodes", format_, ids)
    salt = zlib.crc32(entry.name.encode(errors="replace")) if validation.spread else 1
    held_out = golden_fraction(ids + salt) < validation.fraction
    names = format_.episode_names(ids) if by_name and validation.fraction else None
    if names:
        draws = golden_fraction(np.array([_key(name) for name in names], np.int64) + salt)
        is_enough = held_out.any() and not validation.spread
        held_out = draws < validation.fraction
        # By chance, a few names may all fall on one side.
        held_out[draws.argmin()] |= is_enough
        held_out[draws.argmax()] = False
    return held_out & ~held_out.all() if validation.spread else held_out


def picked_by_number(entry: ResolvedEntry, format_: Format) -> dict[str, list[str]]:
    """For each list with numbers that can shift: a digest of those, and one of the names that they now stand for."""
    picked = {}
    for key in _LIST_KEYS:
        if numbers := tuple(item for item in _listed(entry, key) if not _is_name(item)):
            ids = np.asarray(format_.episodes().numbers, np.int64)
            if (names := format_.episode_names(ids[_among(numbers, ids)])) is not None:
                picked[key] = [digest(numbers), digest(names)]
    return picked


def _key(name: str) -> int:
    """Names that count up get keys that do, and so an even share of them is held out."""
    number = _LAST_NUMBER.search(name)
    rest = _LAST_NUMBER.sub("", name).encode(errors="surrogatepass")
    return zlib.crc32(rest) + (int(number[0]) if number else 0)


def _required(entry: ResolvedEntry, key: str, format_: Format, ids: np.ndarray) -> np.ndarray:
    """As `_among`, for a list whose episodes must be there, unless they are left out on purpose."""
    items = _numbered(entry, key, format_)
    numbers = np.setdiff1d(_numbers(items), ids)
    empty_runs = [item for item in items if is_run(item) and not _among((item,), ids).any()]
    is_excluded = _among(_numbered(entry, "exclude_episodes", format_), numbers)
    if absent := [*empty_runs, *numbers[~is_excluded]]:
        raise CotrainError(
            f"{entry.path}: `{key}` names {listing(absent, 8)}, "
            f"which are not among its episodes in use ({listing(ids, 8)}).",
            "Fix the list.",
        )
    return _among(items, ids)


def _numbered(entry: ResolvedEntry, key: str, format_: Format) -> Episodes:
    """The key's list, with numbers in place of names."""
    items = _listed(entry, key)
    wanted = set(filter(_is_name, items))
    if not wanted:
        return items
    ids = np.asarray(format_.episodes().numbers, np.int64)
    names = format_.episode_names(ids) or []
    if unknown := wanted.difference(names):
        raise CotrainError(
            f"{entry.path}: `{key}` names {listing(sorted(unknown), 8)}, which it does not have.",
            f"Fix the list. Its episodes: {listing(names or ids, 4)}.",
        )
    named = [number for number, name in zip(ids.tolist(), names, strict=True) if name in wanted]
    return (*(item for item in items if item not in wanted), *named)


def _listed(entry: ResolvedEntry, key: str) -> Episodes:
    given: Episodes | str = getattr(entry, key) or ()
    if not isinstance(given, str):
        return given
    folder, pattern = split(given)
    retry_seconds = entry.files.retry_seconds
    if key != "exclude_episodes" or not glob.has_magic(pattern) or storage_at(folder, retry_seconds).has(pattern):
        return entry.files.episodes(given).list_for(entry.names)
    names = matching_files(folder, pattern, retry_seconds)
    if not names:
        raise CotrainError("matches no file.", "Fix the pattern in `exclude_episodes`.", file=given)
    items: list[int | str] = []
    for file in [entry.files.episodes(f"{folder}/{name}") for name in names]:
        with suppress(CotrainError):  # each file may speak of other datasets
            items += file.list_for(entry.names)
    return tuple(items)


def _is_name(item: int | str) -> bool:
    return isinstance(item, str) and not is_run(item)


def _numbers(items: Episodes) -> np.ndarray:
    return np.array([item for item in items if isinstance(item, int)], np.int64)


def _among(items: Episodes, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`. The items are numbers and runs."""
    named = np.isin(ids, _numbers(items))
    for start, stop in (map(int, item.split(":")) for item in items if isinstance(item, str)):
        named |= (ids >= start) & (ids < stop)
    return named
