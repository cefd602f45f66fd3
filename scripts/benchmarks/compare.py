"""CPU time for one training sample: cotrain, the lerobot package, a float32 baseline, and decoding alone.

The peers need an environment of their own, with FFmpeg's libraries on the machine for torchcodec:

    python3.12 -m venv .venv-peers && .venv-peers/bin/pip install "lerobot[dataset]==0.6.1"
"""

import os
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
from running import bench, in_turns, last_json, parser, spread
from workloads import WORKLOADS, build

# Makes glibc keep freed memory, which spares float32 pipelines most of their page faults.
KEEP_FREED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
SEEDS = count()  # each run of a peer draws other windows


def write_ms() -> float:
    """One write of a sample's images, to memory that is not in the processor's cache."""
    canvases = np.ones((16, 33, 352, 640, 3), np.uint8)
    began = time.process_time()
    canvases.fill(2)
    return 1000 * (time.process_time() - began) / len(canvases)


def peer_ms(python: str, contender: str, root: Path, samples: int, variables: dict[str, str]) -> float:
    command = [python, Path(__file__).with_name("peers.py"), contender, root, samples, next(SEEDS)]
    return last_json(command, os.environ | variables | {"HF_HUB_OFFLINE": "1"})["cpu_ms_per_sample"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    arguments.add_argument("--peer-samples", type=int, default=8, help="in each repeat")
    arguments.add_argument("--workloads", nargs="+", default=("h264", "av1", "av1_vga"))
    given = arguments.parse_args()
    for name in given.workloads:
        root = build(name, given.footage, given.folder)
        peers = {
            f"{contender}, {allocator}": partial(peer_ms, given.peers, contender, root, given.peer_samples, variables)
            for contender in ("lerobot", "float32", "decoding only")
            for allocator, variables in (("as shipped", {}), ("keeping freed memory", KEEP_FREED))
        }
        own = {
            label: partial(bench, root, given.tokenizer, f"sampling.windows_per_visit={windows}", samples=samples)
            for label, windows, samples in (("cotrain", 16, 512), ("cotrain, 1 window a visit", 1, 64))
        }
        results = in_turns(peers | own, given.repeats)
        whole = [label for label in peers if "decoding" not in label]
        shipped, kept = (min(median(results[one]) for one in whole if word in one) for word in ("shipped", "keeping"))
        decoding = min(median(results[label]) for label in peers if label not in whole)

        print(f"\n{WORKLOADS[name].title}: CPU ms a sample, as median (least to most) of {given.repeats}")
        for label in peers:
            print(f"  {label:36} {spread(results[label])}")
        for label in own:
            runs = results[label]
            times = [run["cpu_ms_per_sample"] for run in runs]
            ours = median(times)
            ratios = f"{shipped / ours:.1f} times less than the faster peer; {kept / ours:.1f} if it keeps memory"
            print(f"  {label:36} {spread(times, 1)}: {ratios}; {decoding / ours:.1f} than decoding only")
            stages = {
                stage: median(run["cpu_ms_by_stage"][stage] for run in runs) for stage in runs[0]["cpu_ms_by_stage"]
            }
            print("   ", "; ".join(f"{stage} {ms:.1f}" for stage, ms in stages.items()))
            print(f"    floor (decoding and one write) {stages['decoding video'] + write_ms():.1f};", end=" ")
            print(f"peak memory {max(run['peak_memory_mb'] for run in runs):,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
