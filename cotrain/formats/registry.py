"""The formats that cotrain knows, by name."""

from collections.abc import Callable
from typing import TypeVar

from cotrain.errors import CotrainError
from cotrain.formats.protocol import Format

FormatClass = TypeVar("FormatClass", bound=type[Format])

_REGISTERED: dict[str, type[Format]] = {}


def register_format(name: str) -> Callable[[FormatClass], FormatClass]:
    """A class decorator, after which any folder that the format recognises can be a recipe's `path`."""

    def register(format_: FormatClass) -> FormatClass:
        known = known_formats().get(name, format_)
        # A class may register again, as when a notebook cell is rerun.
        if (known.__module__, known.__qualname__) != (format_.__module__, format_.__qualname__):
            raise CotrainError(
                f"The format {name!r} is already {known.__module__}.{known.__name__}.", "Choose another name."
            )
        if not hasattr(format_, "marker"):
            raise CotrainError(
                f"The format {name!r} has no `marker`.", "Set it to the name of a file that each of its datasets has."
            )
        _REGISTERED[name] = format_
        return format_

    return register


def known_formats() -> dict[str, type[Format]]:
    """In the order in which they are tried: the users' own, and then the built-in ones."""
    from cotrain.formats.lerobot.format import LeRobot  # late, as worker processes need none of it

    return {**_REGISTERED, "lerobot": LeRobot}
