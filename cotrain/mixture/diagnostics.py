"""Signs, from a few episodes, that statistics do not suit a dataset, or that pooled datasets differ in their units."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from cotrain.arrays import evenly
from cotrain.cache import Arrays, cached, digest
from cotrain.errors import DataFault, listing
from cotrain.formats.base import Columns
from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.embodiment import BOTTOM_ROW, PSEUDO_ACTION_COLUMNS
from cotrain.steps.columns import blocks_of, whole_blocks
from cotrain.steps.normalize import PartStatistics, Statistics, measured_parts
from cotrain.steps.relative import RelativeAction
from cotrain.steps.space import KINDS, ByPart, Kind, PartKey

FEW_EPISODES = 8
ALLOW_MISMATCH = "If it is meant, set `statistics.allow_mismatch: true`."
_MOST_BLOCKS = 500  # of an episode
_LEVELS = np.linspace(0.01, 0.99, 50)
_OTHER_UNITS = 10  # times as large; degrees are 57 times radians
_CLOSER_SWAPPED = 4  # times
_REORDER = "List each dataset's columns in one order, in an embodiment recipe of its own with the same `name`."
_MUCH_OUTSIDE = 0.25
_NORMALISED_REACH = 4  # standard deviations, for a model that takes those
_AT_REST = 0.01  # of the range of the dimension that moves most
_LARGEST_OFFSET = 20  # even in degrees or millimetres
_SAME_ENDS = 0.1  # of the range


def dimension_names(dataset: BoundDataset, kind: Kind, part: str) -> list[str]:
    """The dataset's own, for a part as it is read; none unless each dimension has one."""
    pieces = getattr(dataset.robot, kind).get(part, ())
    columns = dataset.schema.columns
    names = [name for column, start, stop in pieces for name in (columns[column].dimension_names or ())[start:stop]]
    return names if len(names) == sum(piece.width for piece in pieces) else []


def dimension_labels(dataset: BoundDataset, kind: Kind) -> list[str]:
    """For each dimension after the steps: its part and index, and the dataset's own name where that still applies."""
    labels = []
    for name, part in dataset.chain.output[kind].items():
        own = dimension_names(dataset, kind, name)
        labels += [f"{name}[{at}]" + (f" {own[at]}" if len(own) == part.width else "") for at in range(part.width)]
    return labels


def sample_quantiles(dataset: BoundDataset, episodes: int = FEW_EPISODES) -> ByPart[np.ndarray]:
    """By part, float64 [50, width]: evenly spaced quantiles from q01 to q99. No parts if no block could be read."""
    data, robot, space = dataset.statistics_input(), dataset.robot, dataset.chain.output
    chosen = data.episodes[evenly(len(data.episodes), episodes)]

    def compute() -> Arrays:
        seen: dict[str, list[np.ndarray]] = {}
        for _, columns in dataset.reader.whole_episodes(chosen, list(robot.column_widths)):
            if isinstance(columns, DataFault):
                continue  # set-up has reported it
            parts, finite = data.parts_of(columns)
            anchors = whole_blocks(finite, data.block_offsets)
            if not len(anchors):
                continue
            some = anchors[evenly(len(anchors), _MOST_BLOCKS)]
            motion = data.motion(parts, some)
            for kind in filter(space.__getitem__, KINDS):
                rows = space.join(kind, motion[kind]).reshape(-1, len(space.dimensions(kind)))
                rows = rows[np.isfinite(rows).all(axis=1)]
                seen.setdefault(kind, []).append(rows[evenly(len(rows), _MOST_BLOCKS)])
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                kind: np.quantile(np.vstack(rows), _LEVELS, 0) for kind, rows in seen.items() if any(map(len, rows))
            }

    steps = [step.model_dump() for step in robot.embodiment.steps]
    written = robot.embodiment.model_dump(include={"state", "action"})
    source = (dataset.index.files_digest, chosen, data.block_offsets, robot.state, robot.action, written)
    found = cached(
        "glimpse", digest(*source, data.block_starts, steps, repr(space), *dataset.chain.trial_values()), compute
    )
    return ByPart(*(space.split(kind, found[kind]) if kind in found else {} for kind in KINDS))


class Mismatch(NamedTuple):
    code: str
    message: str
    fix: str
    is_fault: bool = True  # false where the numbers are likely to be right all the same


def own_mismatches(dataset: BoundDataset) -> list[Mismatch]:
    return [*_raw_pseudo_actions(dataset), *_unrelated_references(dataset), *_transposed_poses(dataset)]


def mismatches(group: Sequence[BoundDataset], episodes: int = FEW_EPISODES) -> Iterator[Mismatch]:
    """Ranges are judged on so many episodes of each dataset."""
    if len(group) < 2 or not group[0].robot.column_widths:
        return
    space, seen = group[0].chain.output, [sample_quantiles(dataset, episodes) for dataset in group]
    for kind in KINDS:
        having = [(dataset, one[kind]) for dataset, one in zip(group, seen, strict=True) if one[kind]]
        by_names = [*_other_quantities(group, kind), *_other_names(group, kind)]
        yield from by_names
        if len(having) > 1:
            datasets = [dataset for dataset, _ in having]
            quantiles = np.stack([space.join(kind, parts) for _, parts in having])
            with np.errstate(all="ignore"):
                by_values = [*([] if by_names else _swapped_halves(datasets, kind, quantiles))]
                by_values = by_values or [*_other_units(datasets, kind, quantiles)]
            yield from by_values


def _few_tables(dataset: BoundDataset, columns: Sequence[str]) -> Iterator[tuple[int, Columns]]:
    filled = np.flatnonzero(dataset.index.lengths * dataset.index.is_readable)
    for episode, table in dataset.reader.whole_episodes(filled[evenly(len(filled), FEW_EPISODES)], columns):
        if not isinstance(table, DataFault):  # set-up has reported it
            yield episode, table


def _raw_pseudo_actions(dataset: BoundDataset) -> Iterator[Mismatch]:
    """They reach the model as they are stored."""
    for kind, name in PSEUDO_ACTION_COLUMNS.items():
        if name in dataset.schema.columns and dataset.marked_spans(kind).any():
            sizes = np.abs(np.concatenate([[0], *(table[name].ravel() for _, table in _few_tables(dataset, [name]))]))
            reach = np.quantile(sizes[np.isfinite(sizes)], 0.99)
            if reach > _NORMALISED_REACH:
                yield Mismatch(
                    "raw_pseudo_actions",
                    f"{dataset.name}: {name!r} reaches {reach:.3g}, so it was not normalised.",
                    "Store it in the model's range, which is usually [-1, 1].",
                )


def _transposed_poses(dataset: BoundDataset) -> Iterator[Mismatch]:
    """A matrix that is stored column by column would give a position of zero, and the inverse rotation."""
    pieces = dataset.robot.bottom_rows
    tables = [table for _, table in _few_tables(dataset, list({piece.column for piece in pieces}))] if pieces else []
    for column, start, stop in pieces if tables else ():
        rows = np.concatenate([table[column][:, start:stop] for table in tables])
        rows = rows[np.abs(rows[:, 3] - 1) < 1e-3]  # a lost hand may hold anything
        if 2 * (np.abs(rows - BOTTOM_ROW).max(axis=1, initial=0) > 1e-3).sum() > len(rows):
            yield Mismatch(
                "transposed_pose",
                f"{dataset.name}: the 4×4 poses in {column!r} do not end in the row 0, 0, 0, 1.",
                "If they are stored column by column, list the column's slices in row order under `aliases`.",
            )


def _unrelated_references(dataset: BoundDataset) -> Iterator[Mismatch]:
    """Relative actions from a state that they never come near, such as a 0 to 1 command from millimetres."""
    robot, chain = dataset.robot, dataset.chain
    if not any(isinstance(step, RelativeAction) for step in chain.steps) or not dataset.ordinary_spans.any():
        return

    def compute() -> Arrays:
        tables = [table for _, table in _few_tables(dataset, list(robot.column_widths))]
        return {name: np.concatenate([table[name] for table in tables]) for name in (tables[0] if tables else ())}

    columns = cached("few-tables", digest(dataset.index.files_digest, robot.column_widths), compute)
    if not columns:
        return
    parts, finite = dataset.statistics_input().parts_of(columns)
    motion = blocks_of(parts, np.flatnonzero(finite), np.zeros(1, np.int64))
    for step, space in zip(chain.steps, chain.spaces, strict=False):
        for name, action, state in step.subtracted(motion, space) if isinstance(step, RelativeAction) else ():
            known = np.isfinite(action + state).all(axis=1)
            if not known.any():
                continue
            (low, high), (state_low, state_high) = (
                np.quantile(one[known], [0.02, 0.98], axis=0) for one in (action, state)
            )
            gaps = np.maximum(low - state_high, state_low - high)
            travel = max((high - low).max(), (state_high - state_low).max())
            # A joint that rests keeps some offset from its command.
            is_apart = (gaps > travel / 10) & ((gaps < 20 * travel) | (gaps > _LARGEST_OFFSET)) & (low < high)
            if is_apart.any():
                at = is_apart.argmax()
                yield Mismatch(
                    "unrelated_reference",
                    f"{dataset.name}: the action part {name!r} is {low[at]:.3g} to {high[at]:.3g}, and the state that "
                    f"it is relative to is {state_low[at]:.3g} to {state_high[at]:.3g}, so they are in other units.",
                    "Leave it out of the embodiment's `relative_action` step.",
                )
        motion = step.forward(motion, space)


def in_smaller_units(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """bool [..., width], from quantiles [..., levels, width]. A joint that merely moves less keeps its size."""
    ranges, other_ranges = (np.ptp(one, axis=-2) for one in (values, others))
    sizes, other_sizes = (np.abs(one).max(axis=-2) for one in (values, others))
    return (ranges > 0) & (ranges * _OTHER_UNITS <= other_ranges) & (sizes * _OTHER_UNITS <= other_sizes)


def _other_quantities(group: Sequence[BoundDataset], kind: Kind) -> Iterator[Mismatch]:
    """Where the embodiment is silent, each dataset says how it spells a rotation, and whether a part holds deltas."""
    for name in group[0].chain.output[kind]:
        holders: dict[str, list[str]] = {}
        for dataset in group:
            part = dataset.chain.output[kind][name]
            quantity = "absolute values" if part.absolute else "deltas or velocities"
            holders.setdefault(quantity + (f" as {part.rotation}" if part.rotation else ""), []).append(dataset.name)
        if len(holders) > 1:
            held = "; ".join(f"{quantity} in {listing(names, 4)}" for quantity, names in holders.items())
            yield Mismatch(
                "pooled_quantities",
                f"Datasets that pool their statistics hold different things in the {kind} part {name!r}: {held}.",
                "If they are the same, give the part its `rotation` or `absolute` in the embodiment. Otherwise respell "
                "them with a `rotation` step, or give them embodiments with different names.",
            )


def _other_names(group: Sequence[BoundDataset], kind: Kind) -> Iterator[Mismatch]:
    spellings: dict[tuple[str, ...], list[str]] = {}
    for dataset in group:
        parts = getattr(dataset.robot, kind)
        names = [dimension_names(dataset, kind, part) for part in parts]
        if names and all(names):
            spellings.setdefault(tuple(name.lower() for part in names for name in part), []).append(dataset.name)
    if len(spellings) > 1:
        pairs = list(combinations(spellings.items(), 2))
        reordered = (pair for pair in pairs if sorted(pair[0][0]) == sorted(pair[1][0]))
        (one, first), (other, second) = next(reordered, pairs[0])
        at = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        how = "list them in another order" if sorted(one) == sorted(other) else "name them differently"
        yield Mismatch(
            "pooled_names",
            f"Datasets that pool their {kind} dimensions {how}: dimension {at} is {one[at]!r} in "
            f"{listing(first, 4)}, and {other[at]!r} in {listing(second, 4)}.",
            f"Nothing is needed if they are the same joints in the same order. Otherwise: {_REORDER}",
            is_fault=sorted(one) == sorted(other),
        )


def _other_units(datasets: Sequence[BoundDataset], kind: Kind, quantiles: np.ndarray) -> Iterator[Mismatch]:
    """`quantiles` are [datasets, levels, width]."""
    widest = np.ptp(quantiles, axis=1).argmax(axis=0)
    is_small = in_smaller_units(quantiles, np.take_along_axis(quantiles, widest[None, None], axis=0))
    ranges = np.ptp(quantiles, axis=1)
    is_small &= ranges > _AT_REST * ranges.max(axis=1, keepdims=True)
    if is_small.any():
        small = int(is_small.sum(axis=1).argmax())
        at, labels = int(is_small[small].argmax()), dimension_labels(datasets[small], kind)
        spans = [
            f"{quantiles[one, 0, at]:.3g} to {quantiles[one, -1, at]:.3g} in {datasets[one].name}"
            for one in (small, widest[at])
        ]
        yield Mismatch(
            "pooled_units",
            f"Datasets that pool their statistics differ over {_OTHER_UNITS} times in range, as radians and degrees "
            f"do: {kind} {labels[at]} is {spans[0]}, and {spans[1]}. The dimensions: "
            f"{listing(np.array(labels)[is_small.any(axis=0)], 8)}. The datasets with the small ranges: "
            f"{listing([datasets[one].name for one in np.flatnonzero(is_small.any(axis=1)).tolist()], 8)}.",
            "Convert them to one unit, give them embodiments with different names, or set statistics.share to dataset.",
        )


def _swapped_halves(datasets: Sequence[BoundDataset], kind: Kind, quantiles: np.ndarray) -> Iterator[Mismatch]:
    """Two arms in the other order, where no names say so."""
    if (width := quantiles.shape[2]) < 4 or width % 2:
        return
    first, swapped = quantiles[0], np.roll(quantiles, width // 2, axis=2)
    extent = np.ptp(np.concatenate([quantiles, swapped]), axis=(0, 1))
    straight, crossed = (
        (np.abs(values - first) / np.where(extent, extent, 1)).mean(axis=(1, 2)) for values in (quantiles, swapped)
    )
    if others := [
        datasets[at].name for at in np.flatnonzero((straight > 0.1) & (straight > _CLOSER_SWAPPED * crossed)).tolist()
    ]:
        yield Mismatch(
            "pooled_order",
            f"The {kind} of {listing(others, 8)} matches that of {datasets[0].name}, with which it is pooled, only "
            "with its two halves swapped. One may list the left arm first, and the other the right.",
            _REORDER,
        )


def parts_outside(dataset: BoundDataset, statistics: Statistics) -> dict[PartKey, float]:
    """The parts of which much lies outside the statistics' range, with that share."""
    shares = {}
    for key, values, (low, high) in _compared(dataset, statistics):
        is_judged = low < high  # a constant has a rule of its own
        slack = 1e-3 * (high - low)
        missed = ((values < low - slack) | (values > high + slack))[:, is_judged]
        if missed.size and missed.mean() > _MUCH_OUTSIDE:
            shares[key] = float(missed.mean())
    return shares


def shares_missed(shares: dict[PartKey, float]) -> str:
    return listing(f"{share:.0%} of the {kind} part {name!r}" for (kind, name), share in shares.items())


def dwarfed_kinds(dataset: BoundDataset, statistics: Statistics) -> list[Kind]:
    """The state or the action, if most of its moving dimensions seem to be in smaller units than the statistics."""
    small, moving = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    for (kind, _), values, ends in _compared(dataset, statistics):
        small[kind] += int(in_smaller_units(values, ends).sum())
        moving[kind] += int(np.count_nonzero(np.ptp(values, axis=0)))
    return [kind for kind in KINDS if 2 * small[kind] > moving[kind]]


def absolute_looking_parts(dataset: BoundDataset, statistics: Statistics) -> list[str]:
    """Relative action parts that have the range of their state in the statistics, as absolute actions would."""
    found = []
    for kind, name in measured_parts(dataset.chain.output, dataset.robot.embodiment.normalize):
        part = dataset.chain.output[kind][name]
        action, state = (_ends(statistics[side].get(name, {}), part.width) for side in ("action", "state"))
        if kind == "action" and action is not None and state is not None and not part.rotation:
            extent = state[1] - state[0]
            is_judged = (extent > 0) & [dimension.relative for dimension in part.dimensions]
            is_same = np.abs(action - state).max(axis=0) < _SAME_ENDS * extent
            found += [name] * bool(2 * is_same[is_judged].sum() > is_judged.sum())
    return found


def _compared(dataset: BoundDataset, statistics: Statistics) -> Iterator[tuple[PartKey, np.ndarray, np.ndarray]]:
    """Each measured part, with its quantiles in the data [levels, width] and its ends in the statistics [2, width]."""
    seen = sample_quantiles(dataset)
    for kind, name in measured_parts(dataset.chain.output, dataset.robot.embodiment.normalize):
        if (values := seen[kind].get(name)) is not None:
            ends = _ends(statistics[kind].get(name, {}), values.shape[1])
            if ends is not None:
                yield (kind, name), values, ends


def _ends(part: PartStatistics, width: int) -> np.ndarray | None:
    """[2, width], over all steps of a block. None if they are not given, which binding the normaliser reports."""
    keys = next((keys for keys in (("q01", "q99"), ("min", "max")) if set(keys) <= part.keys()), ())
    if not keys or any(part[key].shape[-1:] != (width,) for key in keys):
        return None
    return np.stack([np.atleast_2d(part[keys[0]]).min(axis=0), np.atleast_2d(part[keys[1]]).max(axis=0)])
