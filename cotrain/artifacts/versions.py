"""Every stored format names itself and its version."""

from collections.abc import Mapping
from typing import Any

from cotrain.errors import CotrainError


def check_version(stored: Any, kind: str, origin: object, newest: int = 1) -> None:
    """Before anything else is read, so that a newer file gets this message and not a list of unknown keys."""
    if not isinstance(stored, Mapping) or stored.get("format") != kind:
        raise CotrainError(f"{origin}: not in the format {kind!r}.", "Check that it is the right file.")
    if stored.get("version") not in range(1, newest + 1):
        raise CotrainError(
            f"{origin}: has version {stored.get('version')!r}, and this cotrain reads up to {newest}.",
            "Upgrade cotrain.",
        )
