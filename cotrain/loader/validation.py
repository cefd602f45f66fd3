"""The batches of held-out episodes, and a model's errors on them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import PurePath

import numpy as np
import torch

from cotrain.arrays import evenly
from cotrain.errors import CotrainError
from cotrain.loader.distributed import DistributedConfig, worker_count
from cotrain.loader.prefetch import Delivery, Prefetcher
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.collate import Batch
from cotrain.samples.window import read_window
from cotrain.sampling.sampler import SampleIndex
from cotrain.steps.rotations import angles_between
from cotrain.steps.space import window_origin


class EvaluationLoader:
    """Fixed windows of some datasets' held-out episodes, each on exactly one rank.

    Ranks get equally many batches, so that none waits for another. Where that would leave a batch empty, or a window
    is bad, a filler stands in: every mask false, and `position` -1.

    Attributes:
        name: Of its dataset, or under `validation.loaders: entry` of its entry in the recipe.
        dataset_index: Of its first dataset.
    """

    def __init__(
        self,
        mixture: BoundMixture,
        prefetcher: Prefetcher,
        distributed: DistributedConfig,
        name: str,
        datasets: Sequence[int],
        batch_size: int | None = None,
    ) -> None:
        recipe, ranks = mixture.recipe, distributed.ranks
        self._mixture, self._prefetcher, self._distributed, self._datasets = mixture, prefetcher, distributed, datasets
        self.name, self.dataset_index = name, datasets[0]
        self.batch_size = batch_size or recipe.rank_batch_size(ranks.world_size)
        self.num_workers = worker_count(recipe, ranks.on_this_machine)
        windows = held_out_samples(mixture, datasets)
        self._batches: list[list[SampleIndex]] = []
        for blocks in sorted(set(map(mixture.blocks_of, windows)), reverse=True):
            alike = [window for window in windows if mixture.blocks_of(window) == blocks]
            filler = [SampleIndex.filler(alike[0].dataset, blocks)]
            for numbers in evaluation_batches(len(alike), ranks.rank, ranks.world_size, self.batch_size):
                self._batches.append([alike[number] for number in numbers] or filler)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        self._distributed.ranks.check_current()
        deliveries = self._prefetcher.deliveries(self._batches, self._distributed)

        def following() -> Delivery | None:
            with self._prefetcher.lock():
                return next(deliveries, None)

        return (delivery.batch for delivery in iter(following, None))

    def in_batches_of(self, size: int) -> "EvaluationLoader":
        return EvaluationLoader(self._mixture, self._prefetcher, self._distributed, self.name, self._datasets, size)

    def close(self) -> None:
        """End the worker processes. They start again if more is asked for."""
        self._prefetcher.close()


def nothing_held_out() -> CotrainError:
    return CotrainError("No episode is held out to evaluate.", "Set validation.fraction, or `validation_episodes`.")


def held_out_samples(mixture: BoundMixture, datasets: Sequence[int]) -> list[SampleIndex]:
    """Of one loader. A sample's position is its place among them."""
    most = mixture.recipe.validation.max_windows
    windows = [
        SampleIndex(number, *window)
        for number in datasets
        for window in mixture.datasets[number].held_out_windows(most)
    ]
    return [windows[nth]._replace(position=position) for position, nth in enumerate(evenly(len(windows), most))]


def evaluation_batches(count: int, rank: int, world_size: int, batch_size: int) -> list[range]:
    """A rank's batches of `count` items. Ranks get equally many, as even in size as can be; some may be empty."""
    batches = -(-count // (world_size * batch_size)) * world_size
    return [
        range(-(-at * count // batches), -(-(at + 1) * count // batches)) for at in range(rank, batches, world_size)
    ]


def validation_groups(mixture: BoundMixture) -> dict[str, list[int]]:
    """By name, the datasets of each validation loader."""
    most = mixture.recipe.validation.max_windows
    held = [index for index, dataset in enumerate(mixture.datasets) if dataset.held_out_windows(most)]
    if mixture.recipe.validation.loaders == "dataset":
        return {mixture.datasets[index].name: [index] for index in held}
    groups: dict[str, list[int]] = {}
    for number, indices in groupby(held, lambda index: mixture.datasets[index].entry.group):
        members, entry = list(indices), mixture.recipe.datasets[number]
        first = mixture.datasets[members[0]]
        # A glob is called after the last folder before its pattern.
        folder = PurePath(re.split(r"[*?[]", entry.path)[0] + "x").parent.name
        name = first.name if first.entry.path == entry.path else entry.name or folder
        groups[f"{name}-{number}" if name in groups else name] = members
    return groups


def action_errors(mixture: BoundMixture, predicted: np.ndarray, batch: Batch) -> dict[str, np.ndarray]:
    """By part, float32 [B]. All datasets of an entry give the same names, so that ranks can average them."""
    if mixture.recipe.window.offsets:
        raise CotrainError("`action_errors` takes windows of whole blocks.", "Remove `window.offsets`.")
    numbers = batch["dataset_index"].tolist()
    entries = {mixture.datasets[number].entry.group for number in numbers}
    names = [name for dataset in mixture.datasets if dataset.entry.group in entries for name in dataset.robot.action]
    errors = {name: np.full(len(numbers), np.nan, np.float32) for name in names}
    has_own_units = torch.tensor([mixture.datasets[number].borrows_statistics for number in numbers])
    is_pseudo = (batch["is_lapa_instance"] | batch["is_dream_instance"]).cpu() & ~has_own_units
    is_own = batch["has_real_action"].reshape(-1).cpu() & ~is_pseudo
    for row in is_own.nonzero().flatten().tolist():
        dataset, codec = mixture.datasets[numbers[row]], mixture.codecs[numbers[row]]
        episode = int(dataset.index.ids.searchsorted(int(batch["episode_index"][row])))
        _, states, actions = read_window(
            dataset, episode, dataset.window_rows(episode, int(batch["frame_index"][row, 0]))
        )
        steps, block_steps = predicted.shape[1], mixture.recipe.window.block_steps
        known = codec.without_masked(predicted[row], batch["action_mask"][row].cpu().numpy())
        blocks = known.reshape(-1, block_steps, predicted.shape[2])
        anchors = {name: part[:steps:block_steps] for name, part in states.items()}
        decoded = codec.decode(blocks, anchors, window_origin(anchors))
        is_real = batch["action_mask"][row].any(dim=1).cpu().numpy()
        for part in dataset.robot.embodiment.action:
            ours, recorded = decoded[part.name].reshape(steps, -1)[is_real], actions[part.name][:steps][is_real]
            distances = angles_between(ours, recorded, part.rotation) if part.rotation else np.abs(ours - recorded)
            scored = distances[np.isfinite(distances)]  # a sparse part may lack some rows
            errors[part.name][row] = scored.mean() if scored.size else np.nan
    return errors
