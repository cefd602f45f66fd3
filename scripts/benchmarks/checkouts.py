"""CPU time for one sample under this checkout and another, such as the last release, over all their processes.

All contenders stay running and take short turns, so that a shared machine's slow spells fall on all alike. Each takes
256 samples first, and the cached one a whole pass.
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

BATCH_SIZE, TURN, WARM_UP_SAMPLES = 4, 64, 256


def serve(root: str, tokenizer: str, keys: str, whole_pass: str) -> None:
    """Takes a turn's samples for each line read. Prints the CPU seconds so far: its own, and with its workers'."""
    from cotrain import CotrainStream

    entry, process = {"path": root, "embodiment": "oxe_droid"}, psutil.Process()
    stream = CotrainStream(datasets=[entry], tokenizer=tokenizer, batch_size=BATCH_SIZE, **json.loads(keys))
    while stream.position < WARM_UP_SAMPLES or (whole_pass and min(stream.passes.values()) < 1):
        next(stream)
    for _ in sys.stdin:
        for _ in islice(stream, TURN // BATCH_SIZE):
            pass
        seconds = [sum(member.cpu_times()[:2]) for member in (process, *process.children())]
        print(json.dumps([seconds[0], sum(seconds)]), flush=True)


def turn(server: subprocess.Popen) -> list[float]:
    print(file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def main() -> None:
    from workloads import build  # not at the top: it needs this checkout, and `serve` may run under the other

    arguments = parser(__doc__)
    arguments.add_argument("other", type=Path, help="the other checkout")
    arguments.add_argument("--workload", default="h264")
    arguments.add_argument("--other-keys", nargs="+", default=["{}"], help="recipe keys as JSON, for each of its runs")
    arguments.add_argument("--cache-mb", type=float, default=16_384, help="enough for the whole workload")
    arguments.set_defaults(repeats=16)
    given = arguments.parse_args()
    root, this = build(given.workload, given.footage, given.folder), Path(__file__).parents[2]
    contenders = {
        **{f"the other, with {keys}": (given.other, keys, "") for keys in given.other_keys},
        "this checkout, uncached": (this, json.dumps({"frame_cache_mb": 0}), ""),
        "this checkout, cached": (this, json.dumps({"frame_cache_mb": given.cache_mb}), "yes"),
    }
    servers = [
        subprocess.Popen(
            [sys.executable, __file__, "--serve", root, given.tokenizer, *settings],
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout, *settings in contenders.values()
    ]
    totals = np.array([[turn(server) for server in servers] for _ in range(given.repeats + 2)])
    for server in servers:
        server.communicate()
    ms = np.diff(totals[1:], axis=0).mean(axis=0) * 1000 / TURN
    for name, (own, whole) in zip(contenders, ms, strict=True):
        print(
            f"{name}: {whole:.1f} ms of CPU a sample, {whole / ms[0, 1]:.2f} times the first; "
            f"{own:.2f} in the training process"
        )


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
