"""Evaluate on the held-out episodes: means over the real samples of all ranks, by dataset and over all."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from cotrain.samples.collator import Batch
from cotrain.stream.evaluation import EvaluationLoader
from cotrain.stream.ranks import from_every_rank


class HeldOut:
    """One evaluation: this rank's batches of every dataset, and the scores that the model gave them."""

    def __init__(self, loaders: Sequence[EvaluationLoader]) -> None:
        self._loaders = loaders
        self._samples: Counter[str] = Counter()
        self._sums: dict[str, Counter[str]] = defaultdict(Counter)  # by score, then by dataset
        self._latest = "", 0  # the dataset and the real samples of the batch last given

    def __len__(self) -> int:
        return sum(map(len, self._loaders))

    def __iter__(self) -> Iterator[Batch]:
        for loader in self._loaders:
            for batch in loader:
                real = batch["position"] >= 0
                self._latest = loader.name, int(real.sum())
                # A batch of fillers alone is still run, as a sharded model needs every rank in each forward pass.
                yield batch if real.all() or not real.any() else {key: value[real] for key, value in batch.items()}

    def record(self, loss: torch.Tensor, outputs: Any) -> None:
        """The latest batch's loss, and every other output that is a single number."""
        dataset, samples = self._latest
        if not samples:
            return
        named = outputs.items() if isinstance(outputs, Mapping) else ()
        scores = {name: value for name, value in named if isinstance(value, torch.Tensor) and value.ndim == 0}
        self._samples[dataset] += samples
        for name, value in (scores | {"loss": loss.mean()}).items():
            self._sums[name].update({dataset: float(value) * samples})

    def means(self) -> tuple[dict[str, float], int]:
        """`SCORE` and `DATASET_SCORE`, and the number of samples. Every rank must call this."""
        samples: Counter[str] = Counter()
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        for own_samples, own_sums in from_every_rank((self._samples, self._sums)):
            samples.update(own_samples)
            for score, by_dataset in own_sums.items():
                sums[score].update(by_dataset)
        means = {f"{name}_{score}": total / samples[name] for score in sums for name, total in sums[score].items()}
        return means | {score: sums[score].total() / samples.total() for score in sums}, samples.total()
