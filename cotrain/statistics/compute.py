"""Run tables through an embodiment's steps, and summarise what reaches the normaliser."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from cotrain.cache import Arrays, Draft, cached_resumably, digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import Columns
from cotrain.formats.reader import Reader, portion_size, portions
from cotrain.recipe.embodiment import Robot
from cotrain.recipe.mixture import StatisticsSettings
from cotrain.statistics.summary import Chunks, ColumnSummary, Remarks, summarize
from cotrain.steps.base import Chain
from cotrain.steps.columns import RowParts, blocks_of, episode_parts, finite_rows, whole_blocks
from cotrain.steps.normalize import RARE_RANGE, REACH, MotionCodec, PartStatistics, Statistics
from cotrain.steps.space import KINDS, ByPart, Kind, Motion, Space

_BLOCKS_AT_ONCE = 256  # few enough to stay in the processor's cache
_LARGEST = 1e150  # whose square can be summed; some recorders write the largest double for "no reading"
_LEFT_OUT = ("The unreadable tables", "The rows with NaN or infinity", f"The rows with numbers past {_LARGEST:g}")
_UNREADABLE, _NOT_FINITE, _TOO_LARGE = range(len(_LEFT_OUT))

Portion = list[tuple[int, np.ndarray]]  # datasets by their place in the group, each with some of its episodes

_OUTLIERS = 4  # times as far from the least to the most as from q01 to q99


@dataclass(frozen=True)
class StatisticsInput:
    """One dataset's part in a set of statistics."""

    name: str
    reader: Reader
    robot: Robot
    chain: Chain
    episodes: np.ndarray  # int64: as the index counts them
    block_offsets: np.ndarray  # int64 [H]: the rows of a block's steps
    rows_per_step: float
    block_starts: np.ndarray | None  # int64 [K]: the rows of a window's blocks, where an action refers to its start

    def motion(self, parts: RowParts, anchors: np.ndarray) -> Motion:
        """What the steps make of the blocks that start at these rows."""
        return self.chain.forward(blocks_of(parts, anchors, self.block_offsets, self.block_starts))

    def parts_of(self, columns: Columns) -> tuple[RowParts, np.ndarray]:
        """Of a whole episode; with bool [rows], whether all numbers that the robot must have are finite."""
        parts = episode_parts(self.robot, columns, self.rows_per_step)
        return parts, finite_rows(self.robot, parts, max(map(len, columns.values()), default=0))


def measure(group: Sequence[StatisticsInput], settings: StatisticsSettings) -> tuple[Statistics, list[str]]:
    """Statistics pooled over datasets with one output space, and notes on what was left out of them."""
    key = digest(settings.per_horizon, settings.memory_mb, *(part for data in group for part in _identity(data)))
    arrays = cached_resumably("statistics", key, partial(_compute, group, settings))
    summaries: dict[str, ColumnSummary] = {}
    for name, values in arrays.items():
        stream, _, statistic = name.partition(".")
        summaries.setdefault(stream, {})[statistic] = values
    summaries = _rejoined(summaries, group) if _has_gaps(group) else summaries
    notes = _notes(group, arrays["left_out"])
    return _by_part(summaries, group, len(group[0].block_offsets) if settings.per_horizon else None), notes


def _identity(data: StatisticsInput) -> list[object]:
    robot = data.robot
    steps = [(type(step).__module__, type(step).__qualname__, step.model_dump_json()) for step in data.chain.steps]
    # A step's code is part of the key by way of what it does, so that editing a step of one's own is noticed.
    return [
        data.reader.index.files_digest,
        data.reader.schema.filler_actions,
        data.episodes,
        data.block_offsets,
        data.block_starts,
        robot.state,
        robot.action,
        steps,
        *([robot.embodiment.model_dump(include={"state", "action"}), data.rows_per_step] if _has_gaps([data]) else []),
        repr(data.chain.spaces),
        *data.chain.trial_values(),
    ]


def _compute(group: Sequence[StatisticsInput], settings: StatisticsSettings, draft: Draft) -> Arrays:
    to_do, title = _portions(group), f"Statistics of {listing((data.name for data in group), 3)}"
    sizes = [sum(int(group[at].reader.index.lengths[episodes].sum()) for at, episodes in one) for one in to_do]
    read = partial(_read, group, to_do, settings.per_horizon)
    summaries, remarks = summarize(read, sizes, settings.memory_mb * 2**20, draft, title)
    arrays = {f"{stream}.{key}": values for stream, summary in summaries.items() for key, values in summary.items()}
    return arrays | {"left_out": np.array(sorted(remarks), np.int64).reshape(-1, 3)}


def _notes(group: Sequence[StatisticsInput], left_out: np.ndarray) -> list[str]:
    """`left_out` is int64 [N, 3], sorted: the dataset's place in the group, the cause, and the episode's number."""
    return [
        f"{group[at].name}: {_LEFT_OUT[cause]} of episode(s) {listing((row[2] for row in rows), 8)} are left out of "
        "the statistics."
        for (at, cause), rows in groupby(left_out.tolist(), lambda row: row[:2])
    ]


def _portions(group: Sequence[StatisticsInput]) -> list[Portion]:
    """Large datasets are cut, and small ones joined."""
    size = portion_size(sum(len(data.episodes) for data in group))
    found: list[Portion] = []
    filled = size
    for at, data in enumerate(group):
        ids = data.reader.index.ids
        for numbers in portions(data.reader.format, ids[data.episodes], size):
            if filled >= size:
                found, filled = [*found, []], 0
            found[-1].append((at, np.searchsorted(ids, numbers)))
            filled += len(numbers)
    return found


def _read(
    group: Sequence[StatisticsInput], to_do: Sequence[Portion], per_horizon: bool, portion: int, left_out: Remarks
) -> Chunks:
    by_part = _has_gaps(group)
    for at, episodes in to_do[portion]:
        data = group[at]
        robot, index, relative = data.robot, data.reader.index, _relative(data.chain.output)
        for episode, columns in data.reader.whole_episodes(episodes, list(robot.column_widths)):
            number = int(index.ids[episode])
            if isinstance(columns, DataFault):
                left_out.add((at, _UNREADABLE, number))
                continue
            parts, finite = data.parts_of(columns)
            has_action = data.reader.has_action(episode, np.arange(len(finite)))
            for name, rows in _streams(data, parts, finite, has_action, relative, per_horizon, by_part):
                if not (finite.all() and np.isfinite(rows).all()):
                    if not (finite.all() and by_part):
                        left_out.add((at, _NOT_FINITE, number))
                    rows = rows[np.isfinite(rows).all(axis=1)]
                if rows.size and max(rows.max(), -rows.min()) > _LARGEST:
                    left_out.add((at, _TOO_LARGE, number))
                    rows = rows[(np.abs(rows) <= _LARGEST).all(axis=1)]
                yield name, rows


def _streams(
    data: StatisticsInput,
    parts: RowParts,
    finite: np.ndarray,
    has_action: np.ndarray,
    relative: np.ndarray,
    per_horizon: bool,
    by_part: bool,
) -> Chunks:
    """State and action row by row; then what depends on the block's state, over every whole block.

    `by_part`, each part is a stream of its own, so that a row which one lacks still counts for the others.
    """
    chain, space, widths = data.chain, data.chain.output, _part_widths(data.chain.output)

    def chunks(stream: str, values: np.ndarray) -> Chunks:
        pieces = np.split(values, np.cumsum(widths[stream])[:-1], axis=-1) if by_part else [values]
        for nth, piece in enumerate(pieces):
            width = piece[0].size if per_horizon and len(piece) else piece.shape[-1]
            yield f"{stream}-{nth}" if by_part else stream, piece.reshape(-1, width)

    rows = chain.forward(blocks_of(parts, np.flatnonzero(finite), np.zeros(1, np.int64)))
    if space.state:
        yield from chunks("state", space.join("state", rows.state))
    if not relative.all():
        yield from chunks("action", space.join("action", rows.action)[has_action[finite], 0][:, ~relative])
    anchors = whole_blocks(finite & has_action, data.block_offsets) if relative.any() else np.empty(0, np.int64)
    for start in range(0, len(anchors), _BLOCKS_AT_ONCE):
        blocks = data.motion(parts, anchors[start : start + _BLOCKS_AT_ONCE])
        values = space.join("action", blocks.action)
        yield from chunks("relative", values if relative.all() else values.compress(relative, axis=-1))


def _has_gaps(group: Sequence[StatisticsInput]) -> bool:
    return any(data.robot.embodiment.has_gaps for data in group)


def _part_widths(space: Space) -> dict[str, list[int]]:
    """By stream: how many of its dimensions each part has, for those that have any."""
    relative = [sum(dimension.relative for dimension in part.dimensions) for part in space.action.values()]
    absolute = [part.width - count for part, count in zip(space.action.values(), relative, strict=True)]
    widths = {"state": [part.width for part in space.state.values()], "action": absolute, "relative": relative}
    return {stream: [width for width in each if width] for stream, each in widths.items()}


def _rejoined(summaries: dict[str, ColumnSummary], group: Sequence[StatisticsInput]) -> dict[str, ColumnSummary]:
    """The streams of the parts side by side. A part that is masked throughout gets zeros, and is never used."""
    joined: dict[str, ColumnSummary] = {}
    for stream, widths in _part_widths(group[0].chain.output).items():
        parts = [(summaries.get(f"{stream}-{nth}", {}), width) for nth, width in enumerate(widths)]
        some, its_width = max(parts, key=lambda pair: len(pair[0]), default=({}, 0))
        for key, values in some.items():
            steps = len(values) // its_width
            columns = [part.get(key, np.zeros(steps * width)).reshape(steps, width) for part, width in parts]
            joined.setdefault(stream, {})[key] = np.hstack(columns).ravel()
    return joined


def _relative(space: Space) -> np.ndarray:
    return np.array([dimension.relative for dimension in space.dimensions("action")], bool)


def _by_part(summaries: dict[str, ColumnSummary], group: Sequence[StatisticsInput], horizon: int | None) -> Statistics:
    space = group[0].chain.output
    relative = _relative(space)
    needed = {"state": bool(space.state), "action": not relative.all(), "relative": relative.any()}
    if missing := [stream for stream, is_needed in needed.items() if is_needed and stream not in summaries]:
        cause = (
            "no episode holds one whole block of finite rows"
            if missing == ["relative"]
            else "no row is readable and finite"
        )
        raise CotrainError(
            f"{listing(data.name for data in group)}: there are no statistics, as {cause}.",
            "Run `cotrain check`; lower window.block_steps; or pin them with `statistics.file`.",
        )
    parts: dict[Kind, dict[str, ColumnSummary]] = {
        kind: {name: {} for name in space[kind]} for kind in ("state", "action")
    }
    for key, values in summaries.get("state", {}).items():
        for name, part in space.split("state", values).items():
            parts["state"][name][key] = part
    for key in summaries.get("action") or summaries.get("relative", {}):
        values = np.empty((horizon or 1, len(relative)))
        for stream, chosen in (("action", ~relative), ("relative", relative)):
            if chosen.any():
                values[:, chosen] = summaries[stream][key].reshape(-1, chosen.sum())
        for name, part in space.split("action", values).items():
            by_step = horizon and any(dimension.relative for dimension in space.action[name].dimensions)
            parts["action"][name][key] = part if by_step else part[0]
    return ByPart(parts["state"], parts["action"])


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
