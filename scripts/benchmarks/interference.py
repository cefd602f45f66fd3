"""How much the loader slows a training loop that keeps Python busy, with a core to spare.

A step is a fixed amount of work, sized to last a ninth of a second. Short stretches of steps with and without the
loader take turns, so that the drifting speed of a shared machine cancels out. Waiting for data is included. The second
figure is far less noisy: the time in which the loop does anything but its own work. It misses only what makes that
work slower, such as colder caches.
"""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from running import parser
from workloads import build

from cotrain import CotrainDataModule

FED_STEPS, WARM_UP_PAIRS = 8, 4
SETTLING_STEPS = 2  # unfed, so that the work on the last samples is charged wherever it falls


def pure_python(rounds: int) -> None:
    """Never lets go of the GIL by itself."""
    total = 0
    for number in range(rounds):
        total += number * number % 7


def small_torch_calls(rounds: int) -> None:
    """As when Python launches GPU kernels one after another."""
    values = torch.ones(16)
    for _ in range(rounds):
        values = values.mul(1.0)
    # The next large block tidies up after these small ones, 10,000 at a time. A real step asks for its own.
    for _ in range(32):
        bytearray(1 << 16)


def stretch(work, rounds: int, batches=None) -> tuple[float, float]:
    """Seconds in all, and those in which the loop's thread was not at its own work."""
    began, working = time.perf_counter(), 0.0
    for step in range(FED_STEPS + SETTLING_STEPS):
        if batches and step < FED_STEPS:
            next(batches)
        before = time.thread_time()
        work(rounds)
        working += time.thread_time() - before
    wall = time.perf_counter() - began
    return wall, wall - working


def pairs(work, batches, step_s: float) -> Iterator[tuple[tuple[float, float], ...]]:
    """A stretch alone and one that is fed. The step is sized anew for each pair, as the machine's speed drifts."""
    rounds, round_s = 1000, deque(maxlen=8)
    while True:
        alone = stretch(work, rounds)
        yield alone, stretch(work, rounds, batches)
        round_s.append(alone[0] / (FED_STEPS + SETTLING_STEPS) / rounds)
        rounds = round(step_s / np.median(round_s))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--samples-per-second", type=float, default=9)
    arguments.add_argument("--workload", default="h264", choices=("h264", "av1"))
    arguments.add_argument("--workers", type=int, default=1, help="leave the loop a core of its own")
    arguments.set_defaults(repeats=256)
    given = arguments.parse_args()
    torch.set_num_threads(1)
    entry = {"path": build(given.workload, given.footage, given.folder), "embodiment": "oxe_droid"}
    batches = iter(
        CotrainDataModule(
            datasets=[entry], tokenizer=given.tokenizer, batches_per_epoch=10**6, num_workers=given.workers
        ).train_dataloader()
    )
    for _ in range(64):
        next(batches)
    for work in (small_torch_calls, pure_python):
        time.sleep(1)  # lets the loader fill its queue and fall idle
        timed = pairs(work, batches, 1 / given.samples_per_second)
        alone, fed = np.array(list(islice(timed, WARM_UP_PAIRS, WARM_UP_PAIRS + given.repeats))).transpose(1, 2, 0)
        slower, stalled = 100 * (fed - alone) / (alone[0].mean() * FED_STEPS / (FED_STEPS + SETTLING_STEPS))
        errors = [one.std() / len(one) ** 0.5 for one in (slower, stalled)]
        print(
            f"{work.__name__}, at {(FED_STEPS + SETTLING_STEPS) / alone[0].mean():.1f} steps a second: "
            f"slower by {slower.mean():.1f}% (standard error {errors[0]:.1f}), "
            f"and kept from its work for {stalled.mean():.1f}% ({errors[1]:.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
