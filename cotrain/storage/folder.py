"""Files on a local or mounted disk."""

import os
import posixpath
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from cotrain.errors import CotrainError, DataFault
from cotrain.storage.file import RESTORE, File, Identity, Storage


@dataclass(frozen=True)
class Folder(Storage):
    root: str  # not a Path, which would triple the cost of looking at a million files

    @property
    def location(self) -> str:
        return self.root

    def names(self, folder: str = "") -> list[str]:
        found = os.walk(Path(self.root, folder), followlinks=True)
        return sorted(
            Path(parent, name).relative_to(self.root).as_posix() for parent, _, names in found for name in names
        )

    def has(self, name: str) -> bool:
        return os.path.lexists(f"{self.root}/{name}")

    def identify(self, name: str) -> Identity:
        status = os.stat(f"{self.root}/{name}")  # noqa: PTH116
        return Identity(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    def connect(self, name: str) -> BinaryIO:
        path = f"{self.root}/{name}"
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116 - opening a pipe would wait for ever
            raise DataFault("not a regular file.", RESTORE, file=path)
        return open(path, "rb")  # noqa: PTH123

    def neighbours(self) -> list[Storage]:
        root = Path(self.root)
        try:
            return [Folder(str(path)) for path in (root.parent, *sorted(root.iterdir()))]
        except OSError as error:
            raise CotrainError(f"not a dataset folder ({error.strerror}).", "Check the path.", file=root) from None


def local_file(path: Path) -> File:
    return Folder(str(path.parent)).file(path.name)


def stays_inside(name: str) -> bool:
    """Whether a path from a dataset's metadata is below its folder. Symlinks are the owner's business."""
    normal = posixpath.normpath(name.replace("\\", "/"))
    first = normal.partition("/")[0]
    return first not in ("", "..") and ":" not in first and name.isprintable()
