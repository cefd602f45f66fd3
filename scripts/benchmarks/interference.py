"""How much the loader's threads slow a training loop that keeps Python busy, with a core to spare.

A step is a fixed amount of work, sized to last as long as one GPU's step (4.5 samples a second). It is timed with
the loader feeding it, waiting for data included, against the same steps with no loader.
"""

import time

import torch
from running import parser, spread
from workloads import build

from cotrain import CotrainDataModule

STEPS = 48


def pure_python(rounds: int) -> None:
    """Never lets go of the GIL by itself: the worst case for threads."""
    total = 0
    for number in range(rounds):
        total += number * number % 7


def small_torch_calls(rounds: int) -> None:
    """As when Python launches GPU kernels one after another."""
    values = torch.ones(16)
    for _ in range(rounds):
        values = values.mul(1.0)


def seconds(work, rounds: int, batches=None) -> float:
    began = time.perf_counter()
    for _ in range(STEPS):
        if batches:
            next(batches)
        work(rounds)
    return time.perf_counter() - began


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--samples-per-second", type=float, default=4.5)
    given = arguments.parse_args()
    torch.set_num_threads(1)
    entry = {"path": build("h264", given.footage, given.folder), "embodiment": "oxe_droid"}
    batches = iter(
        CotrainDataModule(datasets=[entry], tokenizer=given.tokenizer, batches_per_epoch=10**6).train_dataloader()
    )
    for _ in range(64):
        next(batches)
    for work in (small_torch_calls, pure_python):
        time.sleep(1)
        rounds = round(10_000 * STEPS / seconds(work, 10_000) / given.samples_per_second)
        slowdowns = []
        for _ in range(given.repeats):
            time.sleep(1)  # lets the loader fill its queue and fall idle
            alone = seconds(work, rounds)
            slowdowns.append(100 * (seconds(work, rounds, batches) / alone - 1))
        print(f"{work.__name__}: slower by {spread(slowdowns, 1)} percent", flush=True)


if __name__ == "__main__":
    main()
