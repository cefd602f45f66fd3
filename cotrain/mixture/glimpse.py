"""A look at a few episodes, cheap enough for set-up: how far the state and action range, after the steps."""

import numpy as np

from cotrain.cache import Arrays, cached, digest
from cotrain.errors import DataFault
from cotrain.mixture.dataset import BoundDataset
from cotrain.spacing import evenly
from cotrain.statistics.measuring import blocks_of, finite_rows, whole_blocks
from cotrain.steps.space import KINDS, ByPart

FEW_EPISODES = 8
_MOST_BLOCKS = 500  # of an episode
_LEVELS = np.linspace(0.01, 0.99, 50)


def glimpse(dataset: BoundDataset, episodes: int = FEW_EPISODES) -> ByPart[np.ndarray]:
    """By part, float64 [50, width]: evenly spaced quantiles from q01 to q99. No parts if no block could be read."""
    data, robot, space = dataset.statistics_input(), dataset.robot, dataset.chain.output
    chosen = data.episodes[evenly(len(data.episodes), episodes)]

    def compute() -> Arrays:
        seen: dict[str, list[np.ndarray]] = {}
        for episode, columns in dataset.reader.whole_episodes(chosen, list(robot.column_widths)):
            if isinstance(columns, DataFault):
                continue  # set-up has reported it
            anchors = whole_blocks(finite_rows(robot, columns, int(dataset.index.lengths[episode])), data.block_offsets)
            if not len(anchors):
                continue
            some = anchors[evenly(len(anchors), _MOST_BLOCKS)]
            motion = dataset.chain.forward(blocks_of(robot, columns, some, data.block_offsets))
            for kind in filter(space.__getitem__, KINDS):
                rows = space.join(kind, motion[kind]).reshape(-1, len(space.dimensions(kind)))
                rows = rows[np.isfinite(rows).all(axis=1)]
                seen.setdefault(kind, []).append(rows[evenly(len(rows), _MOST_BLOCKS)])
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                kind: np.quantile(np.vstack(rows), _LEVELS, 0) for kind, rows in seen.items() if any(map(len, rows))
            }

    steps = [step.model_dump() for step in robot.embodiment.steps]
    source = (dataset.index.files_digest, chosen, data.block_offsets, robot.state, robot.action)
    found = cached("glimpse", digest(*source, steps, repr(space), *dataset.chain.trial_values()), compute)
    return ByPart(*(space.split(kind, found[kind]) if kind in found else {} for kind in KINDS))
