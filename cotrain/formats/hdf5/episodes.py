"""Which files a dataset has, which family they belong to, and which episodes are in them."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

import numpy as np

from cotrain.arrays import evenly
from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.hdf5.options import CUSTOM, Family, Layout, family_names, filled, load_family, parts_of, with_keys
from cotrain.formats.hdf5.sandbox import OpenFile, with_file
from cotrain.formats.walk import is_visible, without_linked_copies
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.base import File, LfsPointer, Stamps, Storage

Item = TypeVar("Item")
Result = TypeVar("Result")

SUFFIXES = (".hdf5", ".h5")
PROBES = 8  # files or episodes that stand for the rest
_ITEMS_A_PROCESS, _MOST_PROCESSES = 200, 8


@dataclass(frozen=True)
class EpisodeGroup:
    file: File
    group: str  # empty where the file is the episode
    layout: Family

    @property
    def parts(self) -> dict[str, str]:
        """What its path and its group's name say, by the layout's templates."""
        path = posixpath.normpath(str(self.file)).split("/")
        fitting = (parts_of(template, "/".join(path[-template.count("/") - 1 :])) for template in self.layout.path)
        in_group = parts_of(self.layout.episodes.strip("/"), self.group) if self.layout.episodes else None
        return {"stem": posixpath.splitext(path[-1])[0], **next(filter(None, fitting), {}), **(in_group or {})}

    def inside(self, array: str) -> str:
        return posixpath.join(self.group, array)

    def beside(self, template: str, **more: str) -> str | None:
        """The name in the storage of a file that a template gives, unless the episode's path does not fill it."""
        if (path := filled(template, self.parts | more)) is None:
            return None
        if posixpath.isabs(path):
            return os.path.relpath(os.path.realpath(path), os.path.realpath(self.file.storage.location))
        return posixpath.normpath(posixpath.join(posixpath.dirname(self.file.name), path))


@dataclass(frozen=True)
class EpisodeGroups:
    storage: Storage
    layout: Family
    numbers: np.ndarray  # int64 [E], rising
    places: Sequence[tuple[str, str]]  # for each: its file's name, and its group
    masks: dict[str, list[int]]  # by name: episode numbers

    def __getitem__(self, number: int) -> EpisodeGroup:
        name, group = self.places[int(np.searchsorted(self.numbers, number))]
        return EpisodeGroup(self.storage.file(name), group, self.layout)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Each thread has a process for h5py, which is worth starting only for many files."""
    return map_ahead(function, items, min(1 + len(items) // _ITEMS_A_PROCESS, os.cpu_count() or 1, _MOST_PROCESSES))


def top_folders() -> list[str]:
    """Those to which some family confines its files."""
    return [folder for name in family_names() if (folder := load_family(name).only_below)]


def read_catalogue(storage: Storage, only: str | None, options: Layout, location: str) -> EpisodeGroups:
    names = [only] if only else _file_names(storage, options, location)
    family = load_family(options.family) if options.family else _recognised([storage.file(name) for name in names])
    layout = with_keys(family, options)
    if not options.family and (odd := [name for name in names if not _lies_in(family, storage.file(name))]):
        raise CotrainError(
            f"{odd[0]} is not in a folder named {family.folders}, as others are, so its colours may differ.",
            "Make each robot's folder a dataset of its own, as with a `path` that ends in /*.",
            file=location,
        )
    contents = _contents(storage, names, layout, location) if layout.episodes else {}
    places = [(name, group) for name in names for group in (contents[name]["groups"] if contents else [""])]
    if not places:
        raise CotrainError(f"no file has a group like {layout.episodes}.", "Fix `options.episodes`.", file=location)
    numbers = _numbers([EpisodeGroup(storage.file(name), group, layout) for name, group in places])
    numbered = dict(zip(places, numbers, strict=True))
    masks: dict[str, list[int]] = {}
    for name, content in contents.items():
        for mask, groups in content["masks"].items():
            masks.setdefault(mask, []).extend(numbered[name, group] for group in groups if (name, group) in numbered)
    return EpisodeGroups(storage, layout, np.sort(numbers), sorted(places, key=numbered.__getitem__), masks)


def _file_names(storage: Storage, options: Layout, location: str) -> list[str]:
    below = next(filter(storage.has, top_folders()), "")
    names = [name for name in storage.names(below) if name.lower().endswith(SUFFIXES) and is_visible(name)]
    if chosen := [name for name in names if any(fnmatchcase(name, glob) for glob in options.files)]:
        return sorted(without_linked_copies(storage, chosen), key=_in_counting_order)
    if names:
        raise CotrainError("`options.files` matches no file.", f"There are: {listing(names, 5)}.", file=location)
    raise CotrainError("has no .hdf5 or .h5 file.", "Check the path, and unpack any archives.", file=location)


def _in_counting_order(name: str) -> list[tuple[int, str]]:
    """So that demo_2 comes before demo_10."""
    runs = re.split(r"([0-9]+)", name)
    return [(len(run.lstrip("0")), run.lstrip("0")) if index % 2 else (0, run) for index, run in enumerate(runs)]


def _recognised(files: Sequence[File]) -> Family:
    for file in (files[index] for index in evenly(len(files), PROBES)):
        try:
            fitting = with_file(file, _fitting_families)
        except LfsPointer:
            raise
        except DataFault:  # it is reported with its episodes
            continue
        if placed := [family for family in fitting if _lies_in(family, file)]:
            return max(placed, key=lambda family: len(family.has) + len(family.has_attributes))
        if fitting:
            choices = listing(f"{family.family} (usually in {family.folders})" for family in fitting)
            raise CotrainError(
                "the colour order of its family depends on the robot, which no folder in this path names.",
                f"Set `options.family` to one of: {choices}.",
                file=file,
            )
    return load_family(CUSTOM)


def _fitting_families(opened: OpenFile) -> list[Family]:
    fitting = []
    for family in map(load_family, family_names()):
        for group in _groups(opened, family.episodes)[:1] if family.episodes else [""]:
            has_arrays = family.has and all(opened.ask("has", f"{group}/{path}") for path in family.has)
            if has_arrays and set(family.has_attributes) <= set(opened.ask("attribute_names", group)):
                fitting.append(family)
    return fitting


def _lies_in(family: Family, file: File) -> bool:
    """The nearest folder that any family names decides."""
    for folder in reversed(posixpath.normpath(str(file)).split("/")[:-1]) if family.folders else ():
        if any(_names(other, folder) for other in map(load_family, family_names())):
            return _names(family, folder)
    return not family.folders


def _names(family: Family, folder: str) -> bool:
    return any(fnmatchcase(folder, glob) for glob in (family.folders or "").split("|") if glob)


def _groups(opened: OpenFile, template: str) -> list[str]:
    parent = posixpath.dirname(template := template.strip("/"))
    groups = (posixpath.join(parent, name) for name in opened.ask("members", parent) if is_visible(name))
    return sorted((group for group in groups if parts_of(template, group) is not None), key=_in_counting_order)


def _contents(storage: Storage, names: Sequence[str], layout: Layout, location: str) -> dict[str, dict]:
    """By file: its episodes' groups, and those in each of its masks."""

    def of_one(name: str) -> dict:
        try:
            return with_file(storage.file(name), partial(_groups_and_masks, layout))
        except LfsPointer:
            raise
        except DataFault as fault:  # its episodes cannot be counted, so nor can those after it be numbered
            advice = "Replace the file, or leave it out with `options.files`."
            raise CotrainError(fault.cause, advice).about(file=fault.file) from None

    def compute() -> Arrays:
        found = tracked(in_parallel(of_one, names), f"Listing {location}", len(names))
        return {"contents": to_array(dict(zip(names, found, strict=True)))}

    key = digest(location, Stamps.of(storage, names).values, layout.episodes, layout.masks)
    return from_array(cached("hdf5-groups", key, compute)["contents"])


def _groups_and_masks(layout: Layout, opened: OpenFile) -> dict:
    template = (layout.episodes or "").strip("/")
    masks = {}
    for name in opened.ask("members", layout.masks) if layout.masks else ():
        if isinstance(listed := opened.ask("values", f"{layout.masks}/{name}"), list):
            masks[name] = [posixpath.join(posixpath.dirname(template), str(one)) for one in listed]
    return {"groups": _groups(opened, template), "masks": masks}


def _numbers(episodes: Sequence[EpisodeGroup]) -> list[int]:
    """Those that their names end in, if all have one and no two the same. Otherwise they are counted from 0."""
    numbers = []
    for episode in episodes:
        parts = episode.parts
        if not (own := re.search(r"(?<![0-9])[0-9]{1,15}$", parts.get("episode") or episode.group or parts["stem"])):
            break
        numbers.append(int(own[0]))
    return numbers if len(set(numbers)) == len(episodes) else list(range(len(episodes)))
