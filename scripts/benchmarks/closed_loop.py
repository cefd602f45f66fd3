"""The demo's success over several seeds, under both ways of batching, and what a runner's step costs."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cotrain import CotrainStream, PolicyRunner

SEEDS = range(5)
BY_SHAPE = ["batching=by_shape", *(f"datasets.{number}.video={{height: 24, width: 32}}" for number in (2, 3))]


def success(folder: Path, seed: int, overrides: list[str]) -> list[int]:
    """In percent: trained and random, for one robot and then the other."""
    command = [sys.executable, "-m", "cotrain", "demo", "-o", folder, "--seed", str(seed), *overrides]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(rate) for pair in re.findall(r"(\d+)% against (\d+)%", printed) for rate in pair]


def step_times(folder: Path, frames: int) -> np.ndarray:
    """Milliseconds, for three 480×640 cameras on the default canvas, with a model that takes no time."""
    entry = {"path": folder / "data/one_arm", "embodiment": "oxe_droid"}
    processor = CotrainStream(
        {"datasets": [entry]}, tokenizer=folder / "tokenizer", window={"block_steps": 6}
    ).processor()
    runner = PolicyRunner(processor, lambda inputs: np.zeros((1, 6, 32)), frames=frames)
    pictures = np.random.default_rng(0).integers(256, size=(3, 480, 640, 3), dtype=np.uint8)
    observation = dict(zip(processor.robot.cameras, pictures, strict=True)) | {"observation.state": np.zeros(8)}
    times = []
    for _ in range(660):
        began = time.perf_counter()
        runner.step(observation)
        times.append(1000 * (time.perf_counter() - began))
    return np.reshape(times[60:], (-1, 6))


with tempfile.TemporaryDirectory() as scratch:
    for name, overrides in {"mixed": [], "by_shape": BY_SHAPE}.items():
        rates = np.array([success(Path(scratch, f"{name}-{seed}"), seed, overrides) for seed in SEEDS])
        print(f"{name}: one_arm, random, two_arms, random", rates, "mean", rates.mean(axis=0), sep="\n", flush=True)
    for count in (1, 9):
        ms = step_times(Path(scratch, "mixed-0"), count)
        print(f"{count} frame(s): {ms[:, 0].mean():.2f} ms in a step that predicts, {ms[:, 1:].mean():.2f} in another")
