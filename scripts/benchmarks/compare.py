"""CPU time for one training sample: cotrain, the lerobot package, a float32 baseline, and decoding alone.

The peers need an environment of their own, with FFmpeg's libraries on the machine for torchcodec:

    python3.12 -m venv .venv-peers && .venv-peers/bin/pip install "lerobot[dataset]==0.7.1"
"""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

from checkouts import TURN
from running import in_turns, last_json, parser, spread
from workloads import WORKLOADS, build

# Makes glibc keep freed memory, which spares float32 pipelines most of their page faults.
KEEP_FREED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
SEEDS = count()  # each run of a peer draws other windows


def own_ms(root: Path, tokenizer: str, cache_mb: int) -> float:
    """Over all processes, at batch size 4. With a cache, it is timed after a whole pass."""
    keys, turns = json.dumps({"frame_cache_mb": cache_mb}), 4
    command = [sys.executable, Path(__file__).with_name("checkouts.py"), "--serve", root, tokenizer, keys]
    said = subprocess.check_output([*command, "yes" if cache_mb else ""], input="\n" * (1 + turns), text=True)
    seconds = [json.loads(line)[1] for line in said.splitlines()]
    return 1000 * (seconds[-1] - seconds[0]) / (turns * TURN)


def peer_ms(python: str, contender: str, root: Path, samples: int, variables: dict[str, str]) -> float:
    command = [python, Path(__file__).with_name("peers.py"), contender, root, samples, next(SEEDS)]
    return last_json(command, os.environ | variables | {"HF_HUB_OFFLINE": "1"})["cpu_ms_per_sample"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    arguments.add_argument("--peer-samples", type=int, default=8, help="in each repeat")
    arguments.add_argument("--workloads", nargs="+", default=("h264", "av1_vga"))
    given = arguments.parse_args()
    for name in given.workloads:
        root = build(name, given.footage, given.folder)
        peers = {
            f"{contender}, {allocator}": partial(peer_ms, given.peers, contender, root, given.peer_samples, variables)
            for contender in ("lerobot", "float32", "decoding only")
            for allocator, variables in (("as shipped", {}), ("keeping freed memory", KEEP_FREED))
        }
        own = {
            "cotrain, uncached": partial(own_ms, root, given.tokenizer, cache_mb=0),
            "cotrain, cached": partial(own_ms, root, given.tokenizer, cache_mb=16_384),
        }
        results = in_turns(peers | own, given.repeats)
        whole = [label for label in peers if "decoding" not in label]
        shipped, kept = (min(median(results[one]) for one in whole if word in one) for word in ("shipped", "keeping"))
        decoding = min(median(results[label]) for label in peers if label not in whole)

        print(f"\n{WORKLOADS[name].title}: CPU ms a sample, as median (least to most) of {given.repeats}")
        for label in peers:
            print(f"  {label:36} {spread(results[label])}")
        for label in own:
            ours = median(results[label])
            ratios = f"{shipped / ours:.1f} times less than the faster peer; {kept / ours:.1f} if it keeps memory"
            print(f"  {label:36} {spread(results[label], 1)}: {ratios}; {decoding / ours:.1f} than decoding only")


if __name__ == "__main__":
    main()
