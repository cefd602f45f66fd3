"""The errors that a user can mend. Each message names the place, the cause and the mend."""

import difflib
import textwrap
from collections.abc import Iterable


class CotrainError(Exception):
    """Bad input of any kind: a recipe, a dataset, a tokenizer, an observation or a checkpoint."""


class DataFault(CotrainError):
    """One file of a dataset cannot give what was asked of it. Training replaces the sample and goes on."""


class StorageFault(DataFault):
    """The storage kept failing to deliver a file, which may itself be sound."""


def listing(names: Iterable[object], most: int = 30) -> str:
    """Names for a message, cut off after `most`."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return (", ".join(words[:most]) or "none") + rest


def brief(cause: object, most: int = 300) -> str:
    """A library's own message on one line, cut between words."""
    return textwrap.shorten(str(cause), most, placeholder=" ...")


def nearest(name: str, choices: Iterable[str]) -> str:
    """The choice most like a misspelt name."""
    return next(iter(difflib.get_close_matches(name, list(choices), n=1, cutoff=0)), "")
