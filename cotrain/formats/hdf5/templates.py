"""Paths in which `{NAME}` stands for a part."""

import re
from collections.abc import Mapping
from functools import cache

_PART = re.compile(r"\{([A-Za-z_]\w*)\}")


def parts_of(template: str, text: str) -> dict[str, str] | None:
    """What each name stands for, or None if the text does not fit."""
    match = _pattern(template).fullmatch(text)
    return match and dict(zip(_PART.findall(template), match.groups(), strict=True))


def filled(template: str, parts: Mapping[str, str]) -> str | None:
    """None if a part is not known."""
    if any(name not in parts for name in _PART.findall(template)):
        return None
    return _PART.sub(lambda match: parts[match[1]], template)


@cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile("([^/]+?)".join(map(re.escape, _PART.split(template)[::2])))
