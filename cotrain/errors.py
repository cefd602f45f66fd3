"""The errors that a user can fix. Each message says where, what is wrong, and what to do."""

import copy
import difflib
import textwrap
from collections.abc import Iterable
from typing import Any, Self


class CotrainError(Exception):
    """Bad input of any kind: a recipe, a dataset, a tokenizer, an observation or a checkpoint.

    Attributes:
        cause: Where, and what is wrong.
        advice: What to do about it. The message is the cause and then the advice.
        file: The path or address of the file at fault, or None.
        dataset: The dataset's name in the mixture, or None.
        episode: The dataset's own number for the episode, or None.
    """

    def __init__(
        self,
        cause: object = "",
        advice: str = "",
        *,
        file: object = None,
        line: int | None = None,
        dataset: str | None = None,
        episode: int | None = None,
    ) -> None:
        where = "" if file is None else f"{file}, line {line}: " if line else f"{file}: "
        self.cause, self.advice = f"{where}{cause}", advice
        self.file, self.dataset, self.episode = None if file is None else str(file), dataset, episode
        super().__init__(str(self))

    def __str__(self) -> str:
        gap = " " if self.advice and not self.cause.endswith("\n") else ""
        return f"{self.cause}{gap}{self.advice}"

    def about(self, **fields: Any) -> Self:
        """A copy with these attributes set."""
        error = copy.copy(self)
        vars(error).update(fields)
        error.args = (str(error),)
        return error

    def within(self, context: object, **fields: Any) -> Self:
        """As `about`, with the message starting from `context`."""
        return self.about(cause=f"{context}: {self.cause}", **fields)


class DataFault(CotrainError):
    """A file of a dataset is absent, or its bytes are wrong. Training replaces the sample and goes on."""


class Outage(CotrainError):
    """The storage or the machine kept failing to deliver a file, which may itself be sound. It ends the run."""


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
