"""What one set-up has found out. It asks nothing twice, and rank 0 hands its answers to the other ranks."""

import logging
import pickle
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from cotrain.errors import brief

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Question = tuple[str, str]  # its kind, such as "commit", and what it is about


class Answers:
    def __init__(self, known: Mapping[Question, Any] | None = None) -> None:
        self.known = dict(known or {})
        self.locks: dict[Question, threading.Lock] = {}

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {subject: answer for (own, subject), answer in self.known.items() if own == kind}

    def pickled(self) -> bytes:
        """In one piece, so that what several answers refer to is sent once."""
        try:
            return pickle.dumps(self.known)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            log.warning(
                "Every rank opens the datasets for itself, as a format or a step cannot be pickled (%s).", brief(error)
            )
            return pickle.dumps({question: one for question, one in self.known.items() if question[0] != "dataset"})

    @classmethod
    def unpickled(cls, content: bytes) -> Self:
        """Only for what another rank of the same job has sent."""
        return cls(pickle.loads(content))


current_answers: ContextVar[Answers | None] = ContextVar("current_answers", default=None)


def once(kind: str, subject: str, find: Callable[[], Result], keep: Callable[[Result], bool] | None = None) -> Result:
    """This set-up's answer, or `find()`. It must hold on every machine; `keep` can say that this one does not."""
    if (answers := current_answers.get()) is None:
        return find()
    with answers.locks.setdefault((kind, subject), threading.Lock()):
        if (kind, subject) in answers.known:
            return answers.known[kind, subject]
        found = find()
        if keep is None or keep(found):
            answers.known[kind, subject] = found
        return found


def known(kind: str, subject: str) -> Any:
    """The answer, or None if this set-up has none yet."""
    answers = current_answers.get()
    return answers.known.get((kind, subject)) if answers else None
