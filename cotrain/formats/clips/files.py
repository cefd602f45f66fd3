"""The files of a video folder, loose or in tars. A member of a tar is named `shard.tar/member`."""

import os
import posixpath
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cotrain.cache import cached, digest, from_array, to_array
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError
from cotrain.formats.walk import is_visible, walk
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.base import File, FileInfo, Storage
from cotrain.storage.local import Folder
from cotrain.storage.tar import TarMember, list_members

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_TARS_AT_ONCE = 4
_VERSION = 2  # of a tar's cached members


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_picture(name: str) -> bool:
    return name.lower().endswith(_PICTURE_SUFFIXES)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With 2.mp4 before 10.mp4."""
    digits = re.compile(r"[0-9]+")
    return sorted(sorted(names), key=lambda name: digits.sub(lambda found: found[0].zfill(20), name))


class Files:
    """`only` is the one tar that the dataset is made of. A file outside the dataset is named by its absolute path."""

    def __init__(self, storage: Storage, only: str | None = None) -> None:
        self.storage, self._only = storage, only
        self.location = str(File(storage, only)) if only else storage.location
        self.is_remote = "://" in storage.location
        self._tars: dict[str, FileInfo | None] = {}  # as they were when the folder was walked
        self._members: dict[str, dict[str, list[int]]] = {}
        self._loose: list[str] | None = None

    def __getstate__(self) -> dict[str, object]:
        """What only set-up needs would be most of it."""
        kept = {key: vars(self)[key] for key in ("storage", "_only", "location", "is_remote", "_tars")}
        return kept | {"_members": {}, "_loose": None}

    @property
    def loose(self) -> list[str]:
        if self._loose is None:
            self._loose = [self._only] if self._only else walk(self.storage)
            self.storage.fetch(tars := [name for name in self._loose if name[-4:].lower() == ".tar"])
            self._tars = {tar: self.storage.file(tar).info() for tar in tars}
        return self._loose

    def listing_key(self) -> str:
        """Changes whenever `names` would."""
        return digest("\0".join(self.loose), self._tars)

    @cached_property
    def names(self) -> list[str]:
        """The loose files, and then the members of the tars."""
        loose, tars = self.loose, list(self._tars)
        listed = tracked(map_ahead(self._members_of, tars, _TARS_AT_ONCE), "Listing tars", len(tars)) if tars else []
        members = [(tar, name) for members, tar in zip(listed, tars, strict=True) for name in members]
        return loose + [f"{tar}/{name}" for tar, name in members if not self._is_unpacked(tar, name)]

    @cached_property
    def videos(self) -> list[str]:
        return [name for name in self.names if is_video(name)]

    def file(self, name: str) -> File:
        if name.startswith("/"):
            return Folder(str(Path(name).parent), self.storage.retry_seconds).file(Path(name).name)
        tar, member = self._in_tar(name)
        if tar and (place := self._members_of(tar).get(member)):
            return TarMember(self.storage.file(tar), member, *place).file(member)
        return self.storage.file(name)

    def exists(self, name: str) -> bool:
        """On this machine. It is false during an outage too."""
        return os.path.isfile(posixpath.join(self.storage.location, name))  # noqa: PTH113

    def is_listed(self, name: str) -> bool:
        """This looks at no file, so it downloads nothing."""
        tar, member = (None, name) if name in self._loose_set else self._in_tar(name)
        return member in (self._members_of(tar) if tar else self._loose_set)

    def versions(self, names: Sequence[str]) -> str:
        """A digest that changes when one of these files is written, replaced or removed. A member's is its tar's."""
        holders = dict.fromkeys([self._in_tar(name)[0] or name for name in names] if self._tars else names)
        if type(self.storage) is not Folder:
            self.storage.fetch(holders)
            return digest([self._tars.get(name) or self._identity(name) for name in holders])
        # This is most of a warm set-up, and `File.info` would treble it.
        root, numbers, others = self.storage.root, array("q"), []
        for at, name in enumerate(holders):
            try:
                status = os.stat(name if name[0] == "/" else f"{root}/{name}")  # noqa: PTH116
                numbers.extend((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            except (OSError, OverflowError):
                others.append((at, self._identity(name)))
        return digest(np.frombuffer(numbers, np.int64), others)

    def _identity(self, name: str) -> FileInfo | None:
        if self._loose is not None and name[0] != "/" and name not in self._loose_set and is_visible(name):
            return None  # a list may name a million videos that were never downloaded
        return self.file(name).info()

    def videos_called(self, name: str) -> list[str]:
        """Those whose path, or if `name` has no folder whose own name, is `name` but for case and suffix."""
        return self._videos_by_name.get(_folded(name), [])

    @cached_property
    def _videos_by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for video in self.videos:
            forms = {_folded(form) for form in (video, posixpath.basename(video), self._in_tar(video)[1])}
            for form in forms | {form.rpartition(".")[0] for form in forms}:
                found[form].append(video)
        return dict(found)

    def _in_tar(self, name: str) -> tuple[str | None, str]:
        """The tar and the member's name in it, or None and the name. A folder may be called `x.tar` too."""
        at = name.lower().find(".tar/") + len(".tar")
        return (name[:at], name[at + 1 :]) if name[:at] in self._tars else (None, name)

    def _is_unpacked(self, tar: str, member: str) -> bool:
        """Whether the member lies beside its tar too, or in a folder of the tar's name."""
        folders = posixpath.dirname(tar), tar[: -len(".tar")]
        return is_video(member) and any(posixpath.join(folder, member) in self._loose_set for folder in folders)

    @cached_property
    def _loose_set(self) -> frozenset[str]:
        return frozenset(self.loose)

    def _members_of(self, tar: str) -> dict[str, list[int]]:
        if tar not in self._members:
            file = self.storage.file(tar)
            key = digest(_VERSION, str(file), self._tars[tar])
            members = from_array(cached("tars", key, lambda: {"members": to_array(list_members(file))})["members"])
            self._members[tar] = {name: place for name, place in members.items() if is_visible(name)}
        return self._members[tar]

    def refuse_compressed(self) -> None:
        for name in self.loose:
            if name.lower().endswith(COMPRESSED_TARS):
                raise CotrainError(
                    "a compressed tar cannot be read in place.", "Decompress it to a .tar.", file=self.file(name)
                )

    def name_of(self, path: str) -> str:
        """Of a normalised path that is absolute or starts from the dataset's folder. Outside that, it is absolute."""
        if not path.startswith(("/", "../")) and path != "..":
            return path
        for root in self._roots:
            if (whole := posixpath.normpath(posixpath.join(root, path))).startswith(f"{root}/"):
                return whole[len(root) + 1 :]
        return posixpath.join("/", self._roots[-1], path)

    @cached_property
    def _roots(self) -> tuple[str, str]:
        return posixpath.normpath(self.storage.location), os.path.realpath(self.storage.location)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
