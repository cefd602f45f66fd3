"""Printing. Names and instructions come from datasets, so they are shown as text, never as markup or control codes."""

import logging
import re
import sys
from collections.abc import Sequence

import typer

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str = "", *, colour: str | None = None, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    typer.secho(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream, fg=colour)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    from cotrain.mixture.overview import as_text

    say(as_text(rows))


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:  # a command may open its datasets twice
            self._said.add(message)
            say(f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {message}", error=True)


def show_logs() -> None:
    logger = logging.getLogger("cotrain")
    logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, _Handler)] + [_Handler()]
    logger.setLevel(logging.INFO)
