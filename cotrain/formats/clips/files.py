"""The files of a video folder, loose or in tars. A member of a tar is named `shard.tar/member`."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from cotrain.cache import cached, digest, from_array, to_array
from cotrain.errors import CotrainError
from cotrain.formats.glancing import is_visible, walk
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.changes import Identity
from cotrain.storage.file import File, Storage
from cotrain.storage.folder import Folder
from cotrain.storage.tar import TarMember, list_members

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_TARS_AT_ONCE = 4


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
        self._identities: dict[str, Identity | None] = {}
        self._members: dict[str, dict[str, list[int]]] = {}

    @cached_property
    def loose(self) -> list[str]:
        return [self._only] if self._only else list(walk(self.storage))

    @cached_property
    def names(self) -> list[str]:
        """The loose files, and then the members of the tars."""
        tars = [name for name in self.loose if name.lower().endswith(".tar")]
        self.storage.fetch(tars)
        listed = tracked(map_ahead(self._members_of, tars, _TARS_AT_ONCE), "Listing tars", len(tars)) if tars else []
        return self.loose + [f"{tar}/{name}" for members, tar in zip(listed, tars, strict=True) for name in members]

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

    def identity(self, name: str) -> Identity | None:
        """As it was when first asked for. A member has that of its tar."""
        if name not in self._identities:
            tar, member = self._in_tar(name)
            if tar:
                return self._identities[tar] if member in self._members_of(tar) else None
            self._identities[name] = self.file(name).identity()
        return self._identities[name]

    def has(self, name: str) -> bool:
        """This downloads nothing."""
        is_listed = "://" in self.storage.location and self.storage.has(name)
        return is_listed or self.identity(name) is not None

    def versions(self, names: Iterable[str]) -> str:
        """A digest that changes when one of these files is written, replaced or removed."""
        return digest([(name, self.identity(name)) for name in names])

    def videos_called(self, name: str) -> list[str]:
        """Those whose path, or if `name` has no folder whose own name, is `name` but for case and suffix."""
        return self._videos_by_name.get(_folded(name), [])

    @cached_property
    def _videos_by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for video in self.videos:
            path = _folded(video)
            forms = {path, posixpath.basename(path), self._in_tar(path, must_exist=False)[1]}
            for form in forms | {form.rpartition(".")[0] for form in forms}:
                found[form].append(video)
        return dict(found)

    def _in_tar(self, name: str, *, must_exist: bool = True) -> tuple[str | None, str]:
        if (at := name.lower().find(".tar/")) < 0 or name.startswith("/"):
            return None, name
        tar = name[: at + len(".tar")]
        is_tar = not must_exist or tar in self._members or tar in self._loose_set  # a folder may be called so too
        return (tar, name[len(tar) + 1 :]) if is_tar and (not must_exist or self.identity(tar)) else (None, name)

    @cached_property
    def _loose_set(self) -> frozenset[str]:
        return frozenset(self.loose)

    def _members_of(self, tar: str) -> dict[str, list[int]]:
        if tar not in self._members:
            file = self.storage.file(tar)
            key = digest(str(file), self.identity(tar))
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
