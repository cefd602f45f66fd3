"""Write a file that a user asked for."""

import os
from pathlib import Path

from cotrain.errors import CotrainError


def write_text(path: Path, text: str) -> None:
    """All or nothing, so that a kill leaves the old file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    except OSError as error:
        raise CotrainError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None
