"""Time the statistics of a large dataset, and the encoding of one observation.

python scripts/benchmarks/normalising.py                  # 10 million steps: 2 GB of temporary files
python scripts/benchmarks/normalising.py --steps 1000000

Targets: statistics in under 3 minutes and 2 GiB; one observation in under 10 ms.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import load_mixture
from cotrain.testing import Episode, build_tokenizer, write_dataset
from cotrain.text.tokenizer import load_tokenizer

WIDTH = 16
EPISODE_STEPS = (100, 600)
CAMERAS = [f"observation.images.{name}" for name in ("left", "right", "wrist")]
EMBODIMENT = {
    "views": CAMERAS,
    "layout": "wrist_wide",
    "state": [{"name": "joints", "column": "observation.state"}],
    "action": [{"name": "joints", "column": "action"}],
    "steps": [{"step": "relative_action", "parts": ["joints"]}],
}


def write_tables(root: Path, steps: int) -> None:
    """A table for each episode. Each camera has one stand-in file, as statistics open no video."""
    rng = np.random.default_rng(0)
    walk = np.sin(rng.normal(0, 0.02, (1_000_000, WIDTH)).cumsum(axis=0)).astype(np.float32)
    episodes, left = [], steps
    while left:
        length = min(int(rng.integers(*EPISODE_STEPS)), left)
        rows = walk[rng.integers(len(walk) - length - 1) :][: length + 1]  # views, so that writing needs little memory
        episodes.append(Episode({}, {"observation.state": rows[:-1], "action": rows[1:]}, ["move"] * length))
        left -= length
    info_file = write_dataset(root, episodes) / "meta/info.json"
    info = json.loads(info_file.read_text())
    camera = {"dtype": "video", "shape": [180, 320, 3], "names": ["height", "width", "channels"]}
    info["features"] |= dict.fromkeys(CAMERAS, camera)
    info_file.write_text(json.dumps(info))
    for key in CAMERAS:
        video = root / info["video_path"].format(episode_chunk=0, video_key=key, episode_index=0)
        video.parent.mkdir(parents=True)
        video.write_bytes(b"not a video")
    print(f"Wrote {steps:,} steps of {WIDTH} dimensions in {len(episodes):,} episodes.")


def open_mixture(root: Path) -> BoundMixture:
    return BoundMixture.open(load_mixture({"datasets": [{"path": root, "embodiment": EMBODIMENT}]}))


def time_statistics(root: Path) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    open_mixture(root)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Index and statistics, uncached: {wall:.1f} s wall, {cpu:.1f} s CPU, {peak / 2**30:.2f} GiB at the peak.")


def time_encoding(root: Path, repeats: int = 200) -> None:
    from cotrain import Processor  # loads torch, which must not count towards the statistics' memory

    tokenizer = load_tokenizer(build_tokenizer(root.parent / "tokenizer", ["move"]))
    processor = Processor(open_mixture(root).saved_processor(0), tokenizer)
    rng = np.random.default_rng(0)
    observation = {camera: rng.integers(0, 256, (180, 320, 3), np.uint8) for camera in CAMERAS}
    observation |= {"observation.state": rng.normal(size=WIDTH), "task": "move"}
    processor.encode(observation)
    times = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        processor.encode(observation)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    wall, cpu = np.median(times, axis=0) * 1000
    print(f"Processor.encode, three 180x320 cameras, warm: {wall:.2f} ms wall, {cpu:.2f} ms CPU (medians).")


def in_child(function: Callable[..., None], *arguments: object) -> None:
    """A fresh process for each stage, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COTRAIN_CACHE"] = f"{folder}/cache"
        root = Path(folder) / "dataset"
        in_child(write_tables, root, steps)
        in_child(time_statistics, root)
        in_child(time_encoding, root)


if __name__ == "__main__":
    main()
