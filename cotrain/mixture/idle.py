"""The starts after which a robot stands still, which `skip_idle` leaves out."""

from collections.abc import Iterator

import numpy as np

from cotrain.cache import Arrays, cached, digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.reader import Reader
from cotrain.progress import tracked
from cotrain.recipe.curation import SkipIdle
from cotrain.recipe.pieces import Piece, gather
from cotrain.recipe.robot import Robot


def idle_starts(reader: Reader, robot: Robot, rule: SkipIdle, rows: int) -> dict[int, np.ndarray]:
    """By episode, int64: the rows from which, for `rows` more, no watched dimension moves past the threshold."""
    pieces = _watched(robot, rule)
    episodes = np.flatnonzero(reader.index.lengths)

    def tables(purpose: str) -> Iterator[tuple[int, np.ndarray]]:
        read = reader.whole_episodes(episodes, list(robot.column_widths))
        for episode, columns in tracked(read, purpose, len(episodes)):
            if not isinstance(columns, DataFault):  # reported when indexing
                yield episode, gather({"all": pieces}, columns)["all"]

    def compute() -> Arrays:
        least, most = np.full((2, sum(piece.width for piece in pieces)), [[np.inf], [-np.inf]])
        for _, values in tables("Measuring ranges"):
            least = np.minimum(least, values.min(axis=0, where=np.isfinite(values), initial=np.inf))
            most = np.maximum(most, values.max(axis=0, where=np.isfinite(values), initial=-np.inf))
        tolerance = rule.threshold * (most - least)
        found = {episode: _still_rows(values, tolerance, rows) for episode, values in tables("Finding idle starts")}
        counts = np.array([len(starts) for starts in found.values()], np.int64)
        starts = np.concatenate([np.empty(0, np.int64), *found.values()])
        return {"episodes": np.array(list(found), np.int64), "counts": counts, "starts": starts}

    stored = cached("idle", digest(reader.index.files_digest, pieces, rule.threshold, rows), compute)
    by_episode = zip(stored["episodes"].tolist(), np.split(stored["starts"], stored["counts"].cumsum()), strict=False)
    return {episode: starts for episode, starts in by_episode if len(starts)}


def _watched(robot: Robot, rule: SkipIdle) -> tuple[Piece, ...]:
    absolute = [(part.name, robot.action[part.name]) for part in robot.embodiment.action if part.absolute]
    parts = [*robot.state.items(), *absolute]
    if not parts:
        raise CotrainError("`skip_idle` needs a state or an absolute action, and there is none.", "Remove it.")
    if unknown := set(rule.parts or ()) - dict(parts).keys():
        raise CotrainError(
            f"`skip_idle` cannot watch {listing(sorted(unknown))}.", f"Choose from: {listing(dict(parts))}."
        )
    return tuple(piece for name, pieces in parts if name in (rule.parts or [name]) for piece in pieces)


def _still_rows(values: np.ndarray, tolerance: np.ndarray, rows: int) -> np.ndarray:
    """`values` is [length, width]. The last rows, which have too few after them, go with the last that has enough."""
    highest = lowest = values
    covered, size = 1, min(rows + 1, len(values))
    while covered < size:  # the extremes of ever longer runs of rows
        shift = min(covered, size - covered)
        highest, lowest = np.maximum(highest[:-shift], highest[shift:]), np.minimum(lowest[:-shift], lowest[shift:])
        covered += shift
    with np.errstate(invalid="ignore"):  # rows that are not finite count as moving
        still = (highest - lowest <= tolerance).all(axis=1)
    return np.flatnonzero(np.pad(still, (0, size - 1), mode="edge"))
