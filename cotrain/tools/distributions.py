"""How each dimension's values are spread as the normaliser receives them, and how many it clamps."""

from dataclasses import dataclass

import numpy as np

from cotrain.arrays import evenly
from cotrain.errors import DataFault
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.diagnostics import dimension_labels
from cotrain.steps.columns import whole_blocks
from cotrain.steps.normalize import MotionCodec
from cotrain.steps.space import Kind

MUCH_CLAMPED = 0.05  # q99 clamps 2% by design
MOST_EPISODES = 200
_MOST_BLOCKS = 8000


@dataclass(frozen=True)
class Distribution:
    kind: Kind
    label: str
    values: np.ndarray  # float64 [n]: normalised, but not clamped
    clamped: float  # a share
    is_bounded: bool  # whether its mode clamps it to [-1, 1]


def distributions(dataset: BoundDataset, codec: MotionCodec) -> list[Distribution]:
    """Of every real dimension, from blocks spread evenly over the training episodes."""
    data = dataset.statistics_input()
    episodes = data.episodes[evenly(len(data.episodes), MOST_EPISODES)]
    if not len(episodes) or not codec.normalizers:
        return []
    stride = 1 + int(dataset.index.lengths[episodes].sum()) // _MOST_BLOCKS
    seen: dict[Kind, list[np.ndarray]] = {kind: [] for kind in codec.normalizers}
    for _, columns in dataset.reader.whole_episodes(episodes, list(dataset.robot.column_widths)):
        if isinstance(columns, DataFault):
            continue  # set-up has reported it
        parts, finite = data.parts_of(columns)
        anchors = whole_blocks(finite, data.block_offsets)[::stride]
        if len(anchors):
            motion = data.motion(parts, anchors)
            for kind in seen:
                seen[kind].append(dataset.chain.output.join(kind, motion[kind]))
    found = []
    for kind, normalizer in codec.normalizers.items():
        if not seen[kind]:
            continue
        values = np.concatenate(seen[kind])
        width = values.shape[-1]
        normalised, clamped = (
            normalizer.unclamped(values).reshape(-1, width),
            normalizer.clamps(values).reshape(-1, width),
        )
        rows = values.reshape(-1, width)
        clamped &= np.fmax.reduce(rows) > np.fmin.reduce(rows)  # clamping a constant loses nothing
        known = ~np.isnan(rows)
        found += [
            Distribution(
                kind,
                label,
                normalised[known[:, at], at],
                float(clamped[known[:, at], at].mean()),
                bool((normalizer.limits == 1)[at]),
            )
            for at, label in enumerate(dimension_labels(dataset, kind))
            if normalizer.real[at] and known[:, at].any()
        ]
    return found
