"""A list's other columns, by which a recipe can choose among its clips."""

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")


def field_name(column: str) -> str:
    """`Participant ID` is `participant_id`."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def field_values(cells: Sequence[str | None]) -> list[str | None]:
    """A CSV column, with None for an empty cell, and with decimal points if it is all numbers."""
    is_numbers = all(map(_NUMBER.fullmatch, filter(None, cells)))
    return [(cell.replace(",", ".") if is_numbers else cell) if cell else None for cell in cells]
