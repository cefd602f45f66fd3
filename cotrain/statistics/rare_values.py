"""Give a range to action dimensions whose quantiles would cut off values that matter."""

import numpy as np

from cotrain.steps.codec import MotionCodec
from cotrain.steps.normalizer import RARE_RANGE, REACH, PartStatistics, Statistics
from cotrain.steps.space import KINDS, ByPart, Space

_OUTLIERS = 4  # times as far from the least to the most as from q01 to q99


def with_reach(statistics: Statistics, space: Space) -> Statistics:
    """With a range for each absolute action: its extremes, or its quantiles where outliers dominate."""
    for name, spec in space.action.items():
        part = statistics.action.get(name)
        is_absolute = [spec.absolute and not dimension.relative for dimension in spec.dimensions]
        if part and any(is_absolute):
            is_whole = (part["max"] - part["min"] <= _OUTLIERS * (part["q99"] - part["q01"])) & is_absolute
            ends = np.where(is_whole, part["min"], part["q01"]), np.where(is_whole, part["max"], part["q99"])
            statistics = statistics.with_parts("action", {name: {**part, **dict(zip(REACH, ends, strict=True))}})
    return statistics


def decodes_to_a_constant(codec: MotionCodec) -> np.ndarray:
    """bool [H or 1, action width]."""
    normalizer = codec.normalizers.get("action")
    return np.equal(normalizer.line.span, 0) if normalizer else np.zeros((1, 0), bool)


def with_rare_ranges(statistics: Statistics, codec: MotionCodec, measured: Statistics) -> Statistics:
    """`codec` is bound to `statistics`, and `measured` holds the data's extremes. Every other number stays."""
    if not (is_constant := decodes_to_a_constant(codec)).any():
        return statistics
    space, rests = codec.chain.output, np.asarray(codec.normalizers["action"].line.base)
    for (name, constant), rest in zip(
        space.split("action", is_constant).items(), space.split("action", rests).values(), strict=True
    ):
        low, high = np.atleast_2d(measured.action[name]["min"], measured.action[name]["max"])
        if len(low) > len(constant):
            low, high = low.min(axis=0), high.max(axis=0)
        ends = np.minimum(low, rest), np.maximum(high, rest)
        if (moves := constant & ~np.isclose(*ends, rtol=1e-6, atol=1e-9)).any():
            part = statistics.action[name]
            ranges = {key: np.where(moves, end, part.get(key, 0.0)) for key, end in zip(RARE_RANGE, ends, strict=True)}
            ranges = {key: rows[0] if (rows == rows[0]).all() else rows for key, rows in ranges.items()}
            statistics = statistics.with_parts("action", {name: {**part, **ranges}})
    return statistics


def without_rare_ranges(statistics: Statistics) -> Statistics:
    def measured(part: PartStatistics) -> PartStatistics:
        return {key: values for key, values in part.items() if key not in RARE_RANGE}

    return ByPart(*({name: measured(part) for name, part in statistics[kind].items()} for kind in KINDS))
