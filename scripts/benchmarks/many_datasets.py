"""CPU time of set-up and of a resume, for 50 and 500 datasets that share an exclusion file and a statistics file."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cotrain import CotrainStream
from cotrain.artifacts.statistics import statistics_json
from cotrain.demo.tokenizer import build_tokenizer
from cotrain.demo.writing import Episode, write_dataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.pinning import owner_of
from cotrain.recipe.loading import load_mixture

ROWS = 120


def write(root: Path, seed: int) -> str:
    rng, video = np.random.default_rng(seed), {"observation.images.front": np.zeros((ROWS, 16, 16, 3), np.uint8)}
    episodes = [
        Episode(video, {name: rng.normal(size=(ROWS, 7)) for name in ("observation.state", "action")}, ["pick"] * ROWS)
        for _ in range(2)
    ]
    return str(write_dataset(root, episodes))


def recipe_for(paths: list[str], folder: Path) -> dict:
    """Each dataset has a list and a set of statistics of its own in the two files."""
    folder.mkdir()
    excluded, pinned = folder / "bad.yaml", folder / "statistics.json"
    excluded.write_text(json.dumps({"datasets": {Path(path).name: [1] for path in paths}}))
    entries = [{"path": path, "exclude_episodes": excluded} for path in paths]
    mixture = BoundMixture.open(load_mixture({"datasets": entries, "statistics": {"share": "dataset"}}))
    pinned.write_text(statistics_json(zip(map(owner_of, mixture.datasets), mixture.statistics, strict=True)))
    return {"datasets": entries, "statistics": {"file": pinned}, "tokenizer": build_tokenizer(folder, ["pick"])}


def cpu_seconds(run: Callable[[], object]) -> float:
    began = time.process_time()
    run()
    return time.process_time() - began


def measure(paths: list[str], folder: Path) -> dict[str, float]:
    recipe, streams = recipe_for(paths, folder), []
    os.environ["COTRAIN_CACHE"] = str(folder / "cache")
    return {
        "First set-up": cpu_seconds(lambda: CotrainStream(recipe)),
        "Later set-up": cpu_seconds(lambda: streams.append(CotrainStream(recipe))),
        "Saving and loading the state": cpu_seconds(lambda: streams[0].load_state_dict(streams[0].state_dict())),
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--counts", nargs=2, type=int, default=[50, 500])
    few, many = arguments.parse_args().counts
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["COTRAIN_CACHE"] = str(folder / "cache")
        paths = [write(folder / f"set{number}", number) for number in range(many)]
        measure(paths[:2], folder / "warm-up")  # imports
        small, large = measure(paths[:few], folder / "few"), measure(paths, folder / "many")
    for title in small:
        print(
            f"{title}: {small[title]:.2f} s for {few} datasets and {large[title]:.2f} s for {many}, "
            f"which is {large[title] / many / (small[title] / few):.2f} times as much for each"
        )


if __name__ == "__main__":
    main()
