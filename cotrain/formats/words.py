"""The words of a name, so that `operating` is not taken for `rating`."""

import re


def words_of(name: str) -> list[str]:
    """In lower case, split at punctuation, numbers and capitals: `kLeftHand_0` is k, left, hand and 0."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]
