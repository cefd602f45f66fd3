"""Find the user's DreamZero, and tell whether it is the one that cotrain was written against."""

import hashlib
import inspect
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from cotrain.errors import CotrainError

COMMIT = "ab790c1"


def dreamzero_module(name: str) -> ModuleType:
    """`groot.vla.NAME`."""
    if find_spec("groot") is None:
        raise CotrainError(
            "DreamZero's package, `groot`, cannot be imported.",
            "Start Python in your DreamZero checkout, or install that with `pip install -e .`.",
        )
    return import_module(f"groot.vla.{name}")


def config_folder() -> str:
    return str(Path(dreamzero_module("utils").__path__[0]).with_name("configs"))


@cache
def source_digest(function: Any) -> str:
    """Of a function's source, whatever its blank lines, comment lines and line endings. Empty if there is none."""
    try:
        lines = [line.rstrip() for line in inspect.getsource(function).splitlines()]
    except (OSError, TypeError):
        return ""
    code = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
    return hashlib.sha256(code.encode()).hexdigest()[:12]
