"""Write files whole or not at all, so that a kill leaves the old one as it was."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cotrain.errors import CotrainError


def write_atomically(path: Path, *chunks: bytes | memoryview, by_way_of: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with by_way_of.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        by_way_of.replace(path)
    except OSError:
        with suppress(OSError):
            by_way_of.unlink()
        raise


def write_text(path: Path, text: str) -> None:
    """A file that a user asked for."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        raise CotrainError("is not a regular file.", "Name a file to write.", file=path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        write_atomically(target, text.encode(errors="backslashreplace"), by_way_of=partial)
    except OSError as error:
        raise CotrainError(f"cannot be written ({error.strerror}).", "Choose another path.", file=path) from None


def refuse_inside(output: str, datasets: Iterable[str]) -> None:
    """Each is a path or an address."""
    for dataset in datasets:
        # A folder of the dataset may be a link to another disk.
        forms = (os.path.normpath,) if "://" in dataset + output else (os.path.realpath, os.path.abspath)
        if any(Path(form(output)).is_relative_to(form(dataset)) for form in forms):
            raise CotrainError(
                f"is inside the dataset {dataset}, which cotrain never writes to.", "Choose another path.", file=output
            )
