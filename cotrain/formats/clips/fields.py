"""A list's other columns, by which a recipe can choose among its clips."""

import re
from collections.abc import Iterable, Sequence

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # such as 1,250, which may be thousands
_NUMBER = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")


def field_name(column: str) -> str:
    """`Participant ID` is `participant_id`."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """None unless one of them shows it."""
    plain = (text for text in numbers if ("," in text or "." in text) and not GROUPED.fullmatch(text))
    return min(("," if text.rfind(",") > text.rfind(".") else "." for text in plain), default=None)


def field_values(cells: Sequence[str | None], separator: str) -> list[str | None]:
    """A CSV column, with None for an empty cell. If it is all numbers with decimal commas, they become points."""
    filled = list(filter(None, cells))
    has_commas = all(map(_NUMBER.fullmatch, filled)) and (separator == ";" or decimal_mark(filled) == ",")
    return [(cell.replace(",", ".") if has_commas else cell) if cell else None for cell in cells]
