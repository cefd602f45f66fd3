"""Tell a change of instruction from another wording of the same one."""

from itertools import pairwise

import numpy as np

# No instruction is carried out in three rows, so four texts in twelve rows are wordings.
_FLICKER_TEXTS, _FLICKER_ROWS = 4, 12
_STEADY_ROWS = 8


def changes(texts: np.ndarray) -> np.ndarray:
    """int64: row 0, and each row of object [rows] whose text differs from the one before."""
    return np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))


def span_starts(texts: np.ndarray) -> np.ndarray:
    """int64: the first row of each instruction. That is every change, unless the text flickers."""
    edges = np.append(changes(texts), len(texts))
    if not _flickers(texts, edges):
        return edges[:-1]
    starts = [0]
    for start, stop in pairwise(_stretches(texts, edges)):
        if stop - start >= max(_STEADY_ROWS, 2 * len(set(texts[start:stop]))):  # its wordings do come round
            for row in (start, stop):
                if starts[-1] + _STEADY_ROWS <= row <= len(texts) - _STEADY_ROWS:
                    starts.append(row)
    return np.array(starts)


def _flickers(texts: np.ndarray, edges: np.ndarray) -> bool:
    """Whether the text changes very fast somewhere, or the same few texts keep coming back for moments."""
    if len(edges) <= _FLICKER_TEXTS:
        return False
    if (edges[_FLICKER_TEXTS:] - edges[:-_FLICKER_TEXTS] <= _FLICKER_ROWS).any():
        return True
    runs = np.diff(edges)
    return len(runs) >= 3 * len(set(texts[edges[:-1]])) and len(texts) / len(runs) < _STEADY_ROWS


def _stretches(texts: np.ndarray, edges: np.ndarray) -> list[int]:
    """The edges that no wording spans. A text that returns after another has held steady is a new instruction."""
    kept: list[int] = []
    last_seen: dict[str | None, int] = {}
    for start, stop in pairwise(edges.tolist()):
        kept.append(start)
        while kept[-1] > last_seen.get(texts[start], start):
            kept.pop()
        if stop - start >= _STEADY_ROWS:
            last_seen.clear()
        last_seen[texts[start]] = start
    return [*kept, len(texts)]
