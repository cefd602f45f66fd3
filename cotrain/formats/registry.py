"""The formats that cotrain knows, by name."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TypeVar

from cotrain.errors import CotrainError, brief
from cotrain.formats.protocol import Format

FormatClass = TypeVar("FormatClass", bound=type[Format])

ENTRY_POINTS = "cotrain.formats"
# In the order in which they are tried. Video comes last, as the others' folders hold videos too.
_BUILT_IN = {
    "lerobot": "cotrain.formats.lerobot.format:LeRobot",
    "rlds": "cotrain.formats.rlds.format:Rlds",
    "hdf5": "cotrain.formats.hdf5.format:Hdf5",
    "videos": "cotrain.formats.clips.format:Videos",
}
_REGISTERED: dict[str, type[Format]] = {}


def register_format(name: str) -> Callable[[FormatClass], FormatClass]:
    """A class decorator, after which any folder that the format recognises can be a recipe's `path`."""

    def register(format_: FormatClass) -> FormatClass:
        _check(name, format_)
        _REGISTERED[name] = format_
        return format_

    return register


def known_formats() -> dict[str, type[Format]]:
    """In the order in which they are tried: the users' own, and then the built-in ones."""
    _register_installed()
    return {**_REGISTERED, **_built_in()}


def _built_in() -> dict[str, type[Format]]:
    return {name: resolve_name(address) for name, address in _BUILT_IN.items()}  # late, as a run needs only its own


@cache
def _register_installed() -> None:
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            format_ = entry.load()
        except Exception as error:  # another package's code can raise anything
            raise CotrainError(
                f"The format {entry.name!r} ({entry.value}) cannot be loaded: {type(error).__name__}: {brief(error)}.",
                f"Mend or uninstall {entry.dist.name if entry.dist else 'its package'}.",
            ) from error
        register_format(entry.name)(format_)


def _check(name: str, format_: object) -> None:
    if not (isinstance(format_, type) and issubclass(format_, Format)):
        raise CotrainError(f"The format {name!r} is {format_!r}.", "Give a subclass of cotrain.formats.Format.")
    known = {**_REGISTERED, **_built_in()}.get(name, format_)
    # A class may register again, as when a notebook cell is rerun.
    if (known.__module__, known.__qualname__) != (format_.__module__, format_.__qualname__):
        raise CotrainError(
            f"The format {name!r} is already {known.__module__}.{known.__name__}.", "Choose another name."
        )
    if not isinstance(format_.suffixes, tuple):
        raise CotrainError(f"The format {name!r} has `suffixes` that are no tuple.", 'Write them as (".npz",).')
    if not (format_.marker or format_.suffixes):
        raise CotrainError(
            f"The format {name!r} has no `marker`.",
            "Set it to the name of a file that each of its datasets has, or set `suffixes`.",
        )
