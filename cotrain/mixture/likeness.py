"""Signs that datasets which pool their statistics do not mean the same by a dimension."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cotrain.errors import listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.glimpse import FEW_EPISODES, glimpse
from cotrain.mixture.labels import dimension_labels, dimension_names
from cotrain.steps.space import KINDS, Kind

_OTHER_UNITS = 10  # times as large; degrees are 57 times radians
_CLOSER_SWAPPED = 4  # times
_REORDER = "List each dataset's columns in one order, in an embodiment recipe of its own with the same `name`."


class Mismatch(NamedTuple):
    code: str
    message: str
    fix: str


def mismatches(group: Sequence[BoundDataset], episodes: int = FEW_EPISODES) -> Iterator[Mismatch]:
    """Ranges are judged on so many episodes of each dataset."""
    if len(group) < 2 or not group[0].robot.column_widths:
        return
    space, seen = group[0].chain.output, [glimpse(dataset, episodes) for dataset in group]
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
        (one, first), (other, second) = list(spellings.items())[:2]
        at = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        how = "list them in another order" if sorted(one) == sorted(other) else "name them differently"
        yield Mismatch(
            "pooled_names",
            f"Datasets that pool their {kind} dimensions {how}: dimension {at} is {one[at]!r} in "
            f"{listing(first, 4)}, and {other[at]!r} in {listing(second, 4)}.",
            f"Nothing is needed if they are the same joints in the same order. Otherwise: {_REORDER}",
        )


def _other_units(datasets: Sequence[BoundDataset], kind: Kind, quantiles: np.ndarray) -> Iterator[Mismatch]:
    """`quantiles` are [datasets, levels, width]."""
    widest = np.ptp(quantiles, axis=1).argmax(axis=0)
    is_small = in_smaller_units(quantiles, np.take_along_axis(quantiles, widest[None, None], axis=0))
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
