"""CPU time of set-up and of a resume, for 50 and 500 datasets that share an exclusion file and a statistics file."""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from cotrain import CotrainStream
from cotrain.artifacts.statistics import statistics_json
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.statistics import owner_of
from cotrain.recipe.loading import load_mixture
from cotrain.testing import Episode, build_tokenizer, write_dataset

ROWS = 120


def write(folder: Path, count: int) -> list[str]:
    """Copies of one dataset, each with actions of its own."""
    rng, video = np.random.default_rng(0), {"observation.images.front": np.zeros((ROWS, 16, 16, 3), np.uint8)}
    columns = {name: rng.normal(size=(ROWS, 7)) for name in ("observation.state", "action")}
    original = write_dataset(folder / "original", [Episode(video, columns, ["pick"] * ROWS)] * 2)
    roots = [shutil.copytree(original, folder / f"set{number}") for number in range(count)]
    for file in (min(root.glob("data/*/*.parquet")) for root in roots):
        table = pq.read_table(file).drop_columns("action")
        pq.write_table(table.append_column("action", [rng.normal(size=(len(table), 7)).tolist()]), file)
    return list(map(str, roots))


def measure(paths: list[str], folder: Path) -> dict[str, float]:
    """Each dataset has a list and a set of statistics of its own in the two files."""
    os.environ["COTRAIN_CACHE"] = str(folder / "cache")
    tokenizer, excluded, pinned = build_tokenizer(folder, ["pick"]), folder / "bad.yaml", folder / "statistics.json"
    excluded.write_text(json.dumps({"datasets": {Path(path).name: [1] for path in paths}}))
    entries = [{"path": path, "exclude_episodes": excluded} for path in paths]
    seconds = {}

    @contextmanager
    def timed(title: str) -> Iterator[None]:
        began = time.process_time()
        yield
        seconds[title] = time.process_time() - began

    with timed("Indexing, and writing the statistics"):
        mixture = BoundMixture.open(load_mixture({"datasets": entries, "statistics": {"share": "dataset"}}))
        pinned.write_text(statistics_json(zip(map(owner_of, mixture.datasets), mixture.statistics, strict=True)))
    with timed("Set-up with both files"):
        stream = CotrainStream({"datasets": entries, "statistics": {"file": pinned}, "tokenizer": tokenizer})
    with timed("Saving and loading the state"):
        stream.load_state_dict(stream.state_dict())
    return seconds


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--counts", nargs=2, type=int, default=[50, 500])
    few, many = arguments.parse_args().counts
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = write(folder, many)
        measure(paths[:2], folder / "warm-up")  # imports
        small, large = measure(paths[:few], folder / "few"), measure(paths, folder / "many")
    for title in small:
        print(
            f"{title}: {small[title]:.2f} s for {few} datasets and {large[title]:.2f} s for {many}, "
            f"which is {large[title] / many / (small[title] / few):.2f} times as much for each"
        )


if __name__ == "__main__":
    main()
