"""CPU time for one sample under this checkout and another, such as the last release, over all their processes.

Both stay running and take short turns, so that a shared machine's slow spells fall on both alike.
"""

import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from running import parser

BATCH_SIZE, TURN, WARM_UP_TURNS = 4, 64, 4


def serve(root: str, tokenizer: str, sampling: str) -> None:
    """Takes a turn's samples for each line read. Prints the CPU seconds so far: its own, and with its workers'."""
    from cotrain import CotrainDataModule

    keys = {"tokenizer": tokenizer, "batch_size": BATCH_SIZE, "batches_per_epoch": 10**6}
    data = CotrainDataModule(
        datasets=[{"path": root, "embodiment": "oxe_droid"}], sampling=json.loads(sampling), **keys
    )
    batches, process = iter(data.train_dataloader()), psutil.Process()
    for _ in sys.stdin:
        for _ in islice(batches, TURN // BATCH_SIZE):
            pass
        seconds = [sum(one.cpu_times()[:2]) for one in (process, *process.children())]
        print(json.dumps([seconds[0], sum(seconds)]), flush=True)


def turn(server: subprocess.Popen) -> list[float]:
    print(file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def main() -> None:
    from workloads import build  # not at the top: it needs this checkout, and `serve` may run under the other

    arguments = parser(__doc__)
    arguments.add_argument("other", type=Path, help="the other checkout")
    arguments.add_argument("--workload", default="h264")
    arguments.add_argument("--sampling", default="{}", help="the recipe's `sampling`, as JSON")
    arguments.set_defaults(repeats=32)
    given = arguments.parse_args()
    root = build(given.workload, given.footage, given.folder)
    command = [sys.executable, __file__, "--serve", root, given.tokenizer, given.sampling]
    checkouts = {"this checkout": Path(__file__).parents[2], "the other": given.other}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = [
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(one)}, **pipes) for one in checkouts.values()
    ]
    totals = np.array([[turn(server) for server in servers] for _ in range(WARM_UP_TURNS + given.repeats + 1)])
    for server in servers:
        server.communicate()
    ms = np.diff(totals[WARM_UP_TURNS:], axis=0).mean(axis=0) * 1000 / TURN
    for name, (own, all_) in zip(checkouts, ms, strict=True):
        print(f"{name}: {all_:.1f} ms of CPU a sample, of which {own:.1f} in the training process")
    print(f"ratio: {ms[0, 1] / ms[1, 1]:.2f}")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
