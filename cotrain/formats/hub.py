"""Find the dataset that an hf:// address names, or the datasets that its glob matches."""

import glob
import posixpath
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from cotrain.errors import CotrainError, listing
from cotrain.formats.base import Format
from cotrain.formats.detect import known_formats
from cotrain.storage.base import Storage
from cotrain.storage.hub import Place, hub_storage


def storage_on_the_hub(
    address: str, revision: str | None, retry_seconds: float, named: type[Format] | None, *, stream: bool
) -> tuple[Storage, str | None]:
    """With the file's name, where the address is one file."""
    formats = [named] if named else known_formats().values()
    place = Place.of(address, revision, [(tag, one.marker) for one in formats for tag in one.hub_tags], retry_seconds)
    is_like_a_file = place.path.lower().endswith(_suffixes())
    if not is_like_a_file and (len(files := place.files(retry_seconds)) or not place.path):
        return hub_storage(place, files, retry_seconds, stream=stream), None
    folder, name = posixpath.split(place.path)
    if (beside := place.at(folder).files(retry_seconds)).get(name):
        return hub_storage(place.at(folder), beside, retry_seconds, stream=stream), name
    if len(files := beside.below(f"{name}/")):
        return hub_storage(place, files, retry_seconds, stream=stream), None
    others = listing(dict.fromkeys(one.partition("/")[0] for one in beside.names()), 12)
    raise CotrainError(
        f"there is no such folder or file in commit {place.commit}.",
        f"Check the path and `revision`. {place.at(folder).location} has: {others}.",
        file=place.location,
    )


def matches_on_the_hub(
    pattern: str, revision: str | None, retry_seconds: float, named: type[Format] | None
) -> list[str] | None:
    """By the rules for a glob on disk, from one listing. None if the text is a plain address."""
    if not glob.has_magic(pattern):
        return None
    place = Place.of(pattern, revision, [], retry_seconds)
    parts = place.path.split("/")
    literal = list(takewhile(lambda part: not glob.has_magic(part), parts))
    base, wanted = place.at("/".join(literal)), parts[len(literal) :]
    files = base.files(retry_seconds)
    names = files.names()
    folders = {"", *(above for folder in set(map(posixpath.dirname, names)) for above in _upwards(folder))}
    found = sorted(folder for folder in folders if _matches(folder.split("/") if folder else [], wanted))

    def is_dataset(folder: str) -> bool:
        if named and not named.marker:
            inside = files.below(folder and f"{folder}/")
            return named.recognises(hub_storage(base.at(folder), inside, retry_seconds, stream=True))
        return any(one.marker and files.get(posixpath.join(folder, one.marker)) for one in known_formats().values())

    if "**" in wanted:
        found = list(filter(is_dataset, found))
        if named and not named.marker:  # the folders in such a dataset look like datasets too
            outer = set(found)
            found = [one for one in found if not one or outer.isdisjoint(["", *_upwards(posixpath.dirname(one))])]
    if place.path.lower().endswith(_suffixes()):
        found += [name for name in names if _matches(name.split("/"), wanted)]
    shown = (one for one in found if not posixpath.basename(one).startswith("."))
    return sorted(place.at(posixpath.join(base.path, one).rstrip("/")).address for one in shown)


def _suffixes() -> tuple[str, ...]:
    return tuple(suffix for one in known_formats().values() for suffix in one.suffixes)


def _upwards(folder: str) -> Iterator[str]:
    """It, and the folders above it."""
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    if wanted and wanted[0] == "**":
        return any(_matches(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    if not (parts and wanted):
        return not (parts or wanted)
    return fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])
