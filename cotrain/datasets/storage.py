"""Where a dataset's files are: a folder that is only ever read."""

import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Folder:
    """Files on a local or mounted disk, named by paths relative to `root`."""

    root: Path

    @property
    def location(self) -> str:
        return str(self.root)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def names_under(self, folder: str) -> list[str]:
        found = os.walk(self.root / folder, followlinks=True)
        return sorted(
            (Path(parent) / name).relative_to(self.root).as_posix() for parent, _, names in found for name in names
        )

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that those of these files that exist are under `root`."""

    def path(self, name: str) -> Path:
        self.fetch([name])
        return self.root / name


def stays_inside(name: str) -> bool:
    """Whether a path from a dataset's metadata is below its folder. Symlinks are the owner's business."""
    normal = posixpath.normpath(name.replace("\\", "/"))
    first = normal.partition("/")[0]
    return first not in ("", "..") and ":" not in first and name.isprintable()
