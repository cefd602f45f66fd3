"""What the benchmarks share: their arguments, and cotrain's own measurements in a fresh process."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


def parser(description: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument(
        "footage", type=lambda text: Path(text).resolve(), help="a DROID-like v2 dataset, such as droid_mini"
    )
    arguments.add_argument(
        "--folder", type=lambda text: Path(text).resolve(), default="build/benchmarks", help="for the workloads"
    )
    arguments.add_argument("--tokenizer", default="google/umt5-xxl")
    arguments.add_argument("--repeats", type=int, default=3)
    return arguments


def last_json(command: list[object], environment: dict[str, str] | None = None) -> dict | list:
    """What a command prints, from its first line of JSON on."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    lines = done.stdout.splitlines()
    return json.loads("\n".join(lines[next(at for at, line in enumerate(lines) if line.startswith(("{", "["))) :]))


def bench(root: Path, tokenizer: str, *overrides: str, samples: int = 512) -> dict:
    """`cotrain bench` at batch size 4, and otherwise at the defaults."""
    options = ["--embodiment", "oxe_droid", "--tokenizer", tokenizer, "--samples", samples, "--json", "batch_size=4"]
    return last_json([sys.executable, "-m", "cotrain", "bench", root, *options, *overrides])


def in_turns(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, list]:
    """Each one's results. They take turns, so that a shared machine's slow spells fall on all alike."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    return {name: [results[name] for results in rounds] for name in contenders}


def spread(values: list[float], digits: int = 0) -> str:
    """The median, with the least and the most."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
