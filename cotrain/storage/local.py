"""Files on a local or mounted disk."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal, Self

from cotrain.errors import CotrainError, DataFault
from cotrain.storage.base import ABSENT, RESTORE, File, FileInfo, Missing, Storage
from cotrain.storage.retry import BRIEF_RETRY_S, RETRY_S

EntryKind = Literal["file", "folder", "link"]

_MOST_MOUNTS = 16  # with more top folders than this, they are episodes


@dataclass(frozen=True)
class Folder(Storage):
    """A mount that has gone says "no such file" of everything. `marker` and `mounts` tell that from an absence."""

    root: str  # not a Path, which would triple the cost of looking at a million files
    retry_seconds: float = RETRY_S
    marker: str | None = None  # something that is known to be there
    mounts: tuple[str, ...] | None = None  # those of it and its top folders that held something on opening

    @property
    def location(self) -> str:
        return self.root

    def opened(self, marker: str) -> Self:
        """From now on it is known to be a dataset, and one that this user may read."""
        try:
            self.file(marker).read_with(lambda content: content.read(1))
        except DataFault:  # the format is recognised by something else
            marker = "."
        tops: list[str] = []
        with suppress(OSError), os.scandir(self.root) as found:  # a dataset can be read without being listed
            tops = [one.name for one in found if one.is_dir() and not one.name.startswith((".", "lost+found"))]
        mounts = filter(self._may_be_mount, ["", *tops] if len(tops) <= _MOST_MOUNTS else [""])
        return replace(self, marker=marker, mounts=tuple(mounts))

    def names(self, folder: str = "") -> list[str]:
        found = []
        for entry, kind in self.entries(folder).items() if self.is_folder(folder) else ():
            name = posixpath.join(folder, entry)
            if kind == "file" or not self.is_folder(name):
                found.append(name)
            elif kind == "folder" or not self._leads_back(name):
                found += self.names(name)
        return sorted(found)

    def has(self, name: str) -> bool:
        return self._status(name, follow_links=False) is not None

    def is_folder(self, name: str) -> bool:
        status = self._status(name, follow_links=True)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def entries(self, folder: str) -> dict[str, EntryKind]:
        def scan() -> dict[str, EntryKind]:
            with os.scandir(f"{self.root}/{folder}") as found:
                return {one.name: "link" if one.is_symlink() else "folder" if one.is_dir() else "file" for one in found}

        return self.attempt(folder, scan)

    def stat(self, name: str) -> FileInfo:
        status = os.stat(f"{self.root}/{name}")  # noqa: PTH116
        return FileInfo(status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)

    def connect(self, name: str) -> BinaryIO:
        path = f"{self.root}/{name}"
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116 - opening a pipe would wait for ever
            raise DataFault("not a regular file.", RESTORE, file=path)
        return open(path, "rb")  # noqa: PTH123

    def read_ahead(self, name: str, extents: Iterable[range]) -> None:
        """Have the kernel fetch these bytes. A failure is left for the reading to meet."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), open(f"{self.root}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                for extent in extents:
                    os.posix_fadvise(file.fileno(), extent.start, len(extent), os.POSIX_FADV_WILLNEED)

    def lacks(self, name: str) -> bool:
        """It looks again between two checks of the mount, which may have come back in the meantime."""
        self._check_mounted(name)
        if name == self.marker:  # which has just been seen
            return False
        try:
            self.stat(name)
        except OSError as error:
            if error.errno not in ABSENT:
                raise
            self._check_mounted(name)
            return True
        return False

    def timeout_s(self, error: Exception) -> float:
        """Credentials lapse and are renewed, but a folder that has never let us in is unlikely to."""
        is_barred = isinstance(error, PermissionError) and self.mounts is None
        return min(self.retry_seconds, BRIEF_RETRY_S) if is_barred else self.retry_seconds

    def neighbours(self) -> list[Storage]:
        root = Path(self.root)
        try:
            return [Folder(str(path), retry_seconds=0) for path in (root.parent, *sorted(root.iterdir()))]
        except OSError as error:
            raise CotrainError(f"not a dataset folder ({error.strerror}).", "Check the path.", file=root) from None

    def _leads_back(self, link: str) -> bool:
        """Whether it points at a folder that was passed on the way to it, or at one above such a folder."""
        target = Path(self.root, link).resolve()
        return any(Path(self.root, passed).resolve().is_relative_to(target) for passed in Path(link).parents)

    def _status(self, name: str, *, follow_links: bool) -> os.stat_result | None:
        path = f"{self.root}/{name}"
        try:
            return self.attempt(name, lambda: os.stat(path, follow_symlinks=follow_links))  # noqa: PTH116
        except (Missing, ValueError):  # the latter for a name that no file can have
            return None

    def _check_mounted(self, name: str) -> None:
        mounts = {"", name.partition("/")[0]}.intersection(self.mounts or ())
        try:
            if self.marker:
                self.stat(self.marker)
            is_there = all(map(self._is_filled, mounts))
        except FileNotFoundError:
            is_there = False
        if not is_there:
            raise OSError(errno.ENOENT, "its whole folder has gone")

    def _may_be_mount(self, folder: str) -> bool:
        try:
            return self._is_filled(folder)
        except OSError:  # it may be no part of the dataset, so it is not waited for
            return False

    def _is_filled(self, folder: str) -> bool:
        with os.scandir(f"{self.root}/{folder}") as found:
            return any(found)


def local_file(path: Path) -> File:
    """A file that a recipe or a command names."""
    return Folder(str(path.parent), BRIEF_RETRY_S).file(path.name)


def stays_inside(name: str) -> bool:
    """Whether a path from a dataset's metadata is below its folder. Symlinks are the owner's business."""
    normal = posixpath.normpath(name.replace("\\", "/"))
    first = normal.partition("/")[0]
    return first not in ("", "..") and ":" not in first and name.isprintable()
