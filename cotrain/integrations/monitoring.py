"""What the stream really delivered, over all ranks, as figures for any trainer's logs."""

import time
from collections.abc import Callable

import torch

from cotrain.loader.metrics import INSTANCE_FLAGS
from cotrain.loader.stream import CotrainStream


class Meter:
    """Shares and skips count from its making; speeds from its last reading. Every rank makes and reads one.

    Args:
        summed: Gives a tensor's sum over all processes.
        processes: How many there are. Those that hold parts of one model take the same samples.
    """

    def __init__(self, stream: CotrainStream, summed: Callable[[torch.Tensor], torch.Tensor], processes: int) -> None:
        self._stream, self._summed, self._processes = stream, summed, processes
        self._at_start = self._at_last_reading = self._totals()
        self._time = time.perf_counter()

    def read(self) -> dict[str, float]:
        stream, totals, now = self._stream, self._totals(), time.perf_counter()
        sizes = [len(stream.dataset_names), len(INSTANCE_FLAGS), 1, 1]
        datasets, instances, skips, _ = (totals - self._at_start).split(sizes)
        recent, _, _, waited = (totals - self._at_last_reading).split(sizes)
        copies, seconds = self._processes / stream.distributed.ranks.world_size, now - self._time
        figures = {
            "samples_per_second": recent.sum() / copies / seconds,
            "waiting_seconds": waited / 1e6 / self._processes,
            "waiting_fraction": waited / 1e6 / self._processes / seconds,
            "skips": skips / copies,
            "position": stream.position,
        }
        for kind, count in zip(INSTANCE_FLAGS, instances, strict=True):
            figures[f"instance/{kind}"] = count / datasets.sum()
        for (name, passes), count in zip(stream.passes.items(), datasets, strict=True):
            figures |= {f"share/{name}": count / datasets.sum(), f"passes/{name}": passes}
        self._at_last_reading, self._time = totals, now
        return {f"data/{name}": float(value) for name, value in figures.items()}

    def _totals(self) -> torch.Tensor:
        """Samples by dataset and by instance, skips, and microseconds of waiting."""
        metrics = self._stream.metrics
        counts = [metrics.datasets[index] for index in range(len(self._stream.dataset_names))]
        counts += [*(metrics.instances[kind] for kind in INSTANCE_FLAGS), metrics.skips, round(metrics.waiting_s * 1e6)]
        return self._summed(torch.tensor(counts)).cpu().double()
