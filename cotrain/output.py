"""Write a file that a user asked for."""

import os
from contextlib import suppress
from pathlib import Path

from cotrain.errors import CotrainError


def write_text(path: Path, text: str) -> None:
    """All or nothing, so that a kill leaves the old file whole."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        raise CotrainError(f"{path}: is not a regular file. Name a file to write.")
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(target)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise CotrainError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None
