"""What one parquet file of annotations adds to a warm set-up of 100,000 clips, and to a sample."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from clips import build
from running import last_json, parser

ROWS = 40  # of each clip that have a score


def write_scores(path: Path, clips: int) -> None:
    episodes, rows = np.divmod(np.arange(clips * ROWS), ROWS)
    scores = np.random.default_rng(0).random(len(rows), np.float32)
    pq.write_table(pa.table({"episode_index": episodes, "frame_index": rows, "score": scores}), path, 10_000)


def measure(root: str, tokenizer: str, scores: str = "") -> dict:
    from cotrain import CotrainStream
    from cotrain.text.tokenizer import load_tokenizer

    load_tokenizer(tokenizer)
    entry = {"path": root, "embodiment": "mecka_hands", "annotations": [scores] if scores else []}
    began = time.perf_counter()
    stream = CotrainStream({"datasets": [entry]}, tokenizer=tokenizer, extras=["score"] if scores else [])
    dataset = stream.mixture.datasets[0]
    seconds = time.perf_counter() - began
    episodes = np.random.default_rng(0).integers(len(dataset.index.lengths), size=1000).tolist()
    began = time.process_time()
    for episode in episodes:
        dataset.numbers(episode, dataset.window_rows(episode, 0).steps)
    return {"seconds": seconds, "ms": time.process_time() - began}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--clips", type=int, default=100_000)
    given = arguments.parse_args()
    root = build("list", given.clips, given.footage, given.folder)
    with tempfile.TemporaryDirectory() as cache:
        write_scores(scores := Path(cache, "scores.parquet"), given.clips)
        command = [sys.executable, __file__, "--child", root, given.tokenizer]
        environment = os.environ | {"COTRAIN_CACHE": cache}
        _, *runs = (
            [last_json(command + more, environment) for more in ([], [scores])] for _ in range(1 + given.repeats)
        )
    plain, annotated = (median(run["seconds"] for run in side) for side in zip(*runs, strict=True))
    print(f"Warm set-up: {plain:.2f} s, and {annotated:.2f} s with annotations")
    print(f"Reading them adds {median(one['ms'] - other['ms'] for other, one in runs):.2f} ms of CPU to a sample")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
