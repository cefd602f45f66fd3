"""Corrupt small datasets of each format. Loading must work or raise CotrainError: never hang, crash or raise another.

python scripts/corrupt.py                        # 500 cases
python scripts/corrupt.py 1 --first 137 --keep   # case 137 again, leaving its files to look at
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from cotrain.errors import CotrainError, Outage
from cotrain.testing import Encoding, Episode, build_tokenizer, write_clips, write_dataset

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' writers

EPISODES, ROWS, FPS = 4, 24, 15
START_UP_S = 300
WRONG_VALUES = [None, True, -1, 0, 1.5, 2**62, 1e300, float("nan"), "", "text", [], [[1]], [None], ["a"], {}, {"a": 1}]


def write_originals(folder: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    episodes = [
        Episode(
            {
                f"observation.images.{name}": rng.integers(0, 256, (ROWS, 16, 16, 3), np.uint8)
                for name in ("top", "wrist")
            },
            {name: rng.normal(size=(ROWS, 4)).astype(np.float32) for name in ("observation.state", "action")},
            ["reach"] * (ROWS - 8) + [f"lift cube {number}"] * 8,
        )
        for number in range(EPISODES)
    ]
    parts = {"arm": {"start": 0, "end": 3, "rotation_type": "axis_angle"}, "grip": {"start": 3, "end": 4}}
    modality = {
        "state": parts,
        "action": parts,
        "video": {"head": {"original_key": "observation.images.top"}, "wrist": {}},
        "annotation": {"task": {"original_key": "task_index"}},
    }
    h264, mpeg4 = Encoding(keyframe_interval=10), Encoding("mpeg4", keyframe_interval=10)
    v2 = write_dataset(folder / "v2", episodes, encoding=h264, modality=modality)
    (v2 / "meta/step_filter.jsonl").write_text('{"episode_index": 1, "step_indices": [0, 3]}\n')
    v3 = write_dataset(folder / "v3", episodes, version="v3.0", encoding=h264)
    mixed = write_dataset(folder / "v3-pictures", episodes, version="v3.0", encoding=mpeg4)
    move_into_table(
        mixed, "observation.images.top", np.concatenate([next(iter(one.videos.values())) for one in episodes])
    )
    return [v2, v3, mixed, *write_clip_originals(folder, episodes, h264), *write_robot_originals(folder, episodes)]


def write_clip_originals(folder: Path, episodes: list[Episode], encoding: Encoding) -> list[Path]:
    """With sidecars, in a tar, and as segments in three kinds of list."""
    from tests.formats.clip_files import write_files, write_tar

    clips = [(next(iter(one.videos.values())), one.tasks[-1]) for one in episodes]
    sidecars = write_clips(folder / "sidecars", clips, FPS, encoding)
    write_tar(folder / "tar/shard.tar", {path.name: path.read_bytes() for path in sorted(sidecars.iterdir())})
    video, row = (sidecars / "0.mp4").read_bytes(), {"video": "0.mp4", "start": 0.0, "end": ROWS / FPS, "text": "reach"}
    lists = {"a/metadata.csv": "video,start_frame,end_frame,text\n" + f"0.mp4,0,{ROWS},reach\n" * 2}
    lists |= {"b/metadata.jsonl": [row], "c/metadata.parquet": [row]}
    write_files(folder / "lists", lists | {f"{name}/0.mp4": video for name in "abc"})
    return [sidecars, folder / "tar", folder / "lists"]


def write_robot_originals(folder: Path, episodes: list[Episode]) -> list[Path]:
    """Each with one camera of JPEGs, and one of deflated chunks or PNGs."""
    from tests.formats.hdf5_files import encoded, padded, write_hdf5
    from tests.formats.rlds_writing import Pictures, simple_episode, write_rlds

    records = []
    for number, episode in enumerate(episodes):
        (top, wrist), (state, action) = episode.videos.values(), episode.columns.values()
        pictures = {"top": {"data": top, "compression": "gzip"}, "wrist": padded(encoded(wrist))}
        arrays = {f"observations/images/{name}": values for name, values in pictures.items()}
        arrays |= {"observations/qpos": state, "action": action}
        write_hdf5(folder / f"hdf5/episode_{number}.hdf5", arrays, {"/": {"language_instruction": "reach"}})
        records.append(simple_episode(top, state, action, episode.tasks))
        records[-1]["steps"]["observation"]["wrist_image"] = Pictures(wrist, "jpeg")
    return [folder / "hdf5", write_rlds(folder / "rlds", records)]


def move_into_table(root: Path, camera: str, frames: np.ndarray) -> None:
    cells = []
    for frame in frames:
        Image.fromarray(frame).save(content := io.BytesIO(), "PNG")
        cells.append({"bytes": content.getvalue(), "path": "frame.png"})
    (table,) = root.glob("data/*/*.parquet")
    pq.write_table(pq.read_table(table).append_column(camera, pa.array(cells)), table)
    shutil.rmtree(root / "videos" / camera)
    info = json.loads((root / "meta/info.json").read_bytes())
    info["features"][camera]["dtype"] = "image"
    (root / "meta/info.json").write_text(json.dumps(info))


def cut(path: Path, rng: random.Random) -> str:
    os.truncate(path, size := rng.randrange(path.stat().st_size))
    return f"cut to {size} bytes"


def empty(path: Path, rng: random.Random) -> str:
    path.write_bytes(b"")
    return "emptied"


def delete(path: Path, rng: random.Random) -> str:
    path.unlink()
    return "deleted"


def flip(path: Path, rng: random.Random) -> str:
    content = bytearray(path.read_bytes())
    first = rng.choice([0, max(len(content) - 1500, 0)])  # MP4 and parquet describe themselves at their end
    places = [rng.randrange(first, len(content)) for _ in range(rng.choice([1, 1, 2, 8]))]
    for place in places:
        content[place] ^= rng.choice([1 << rng.randrange(8), 0xFF])
    path.write_bytes(content)
    return f"bytes {places} flipped"


def fields_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container and key, at any depth."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from fields_of(value[key])


def mistype_json(path: Path, rng: random.Random) -> str:
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    record = rng.choice(records)
    container, key = rng.choice([*fields_of(record), *((record, key) for key in record)])
    container[key] = rng.choice(WRONG_VALUES)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"{key!r} set to {container[key]!r}"


def mistype_column(path: Path, rng: random.Random) -> str:
    table = pq.read_table(path)
    name = rng.choice(table.column_names)
    cells, row = table[name].to_pylist(), rng.randrange(len(table))
    wrong = rng.choice([value for value in WRONG_VALUES if value != {}] + [b"\xff", [1.0], [float("inf")] * 4])
    try:
        column, where = pa.array([*cells[:row], wrong, *cells[row + 1 :]]), f"row {row}"
    except (pa.ArrowException, TypeError):
        column = None
    if column is None or rng.random() < 0.3:
        column, where = pa.array([wrong] * len(table)), "every row"
    pq.write_table(table.set_column(table.column_names.index(name), name, column), path)
    return f"{name!r} set to {wrong!r} in {where}"


def mistype_cell(path: Path, rng: random.Random) -> str:
    rows = [line.split(",") for line in path.read_text().splitlines()]
    row, column = rng.randrange(len(rows)), rng.randrange(len(rows[0]))
    rows[row][column] = str(rng.choice(WRONG_VALUES))
    path.write_text("".join(",".join(cells) + "\n" for cells in rows))
    return f"cell {column} of row {row} set to {rows[row][column]!r}"


def mistype_array(path: Path, rng: random.Random) -> str:
    with h5py.File(path, "r+") as file:
        name = rng.choice(["action", "observations/qpos", "observations/images/top", "observations/images/wrist"])
        values = file[name][:]
        wrong = rng.choice([values[:-3], values[:0], values[..., :1], values[:, None], values * np.nan, b"text", 1.5])
        del file[name]
        file[name] = wrong
    return f"{name} set to {np.asarray(wrong).dtype} {list(np.shape(wrong))}"


MISTYPES = {
    ".parquet": mistype_column,
    ".json": mistype_json,
    ".jsonl": mistype_json,
    ".csv": mistype_cell,
    ".hdf5": mistype_array,
}


def corrupt(root: Path, rng: random.Random) -> str:
    is_lerobot = (root / "meta").exists()
    pattern = rng.choice(["meta/**/*.*", "meta/**/*.*", "data/*/*", "videos/*/*/*"]) if is_lerobot else "**/*.*"
    path = rng.choice(sorted(root.glob(pattern)))
    mistype = MISTYPES.get(path.suffix, flip)
    (damage,) = rng.choices([cut, empty, delete, flip, mistype], [2, 1, 1, 8, 8])
    return f"{path.relative_to(root)}: {damage(path, rng)}"


def load(root: Path, tokenizer: Path, workers: int = 0) -> str:
    """Set up, take training batches, and then read every episode."""
    from cotrain import CotrainStream

    outcome, batches = "refused at set-up", []
    with suppress_bad_data():
        stream = CotrainStream(
            datasets=[{"path": root, "fps": FPS if root.name.endswith(("hdf5", "rlds")) else None}],
            tokenizer=tokenizer,
            batch_size=2,
            num_workers=workers,
            window={"blocks": 2, "block_steps": 4, "frame_stride": 2},
            video={"height": 32, "width": 32},
            on_error={"max_skip_fraction": 0.5, "retry_seconds": 0.2},
        )
        outcome = "stopped in training"
        with stream:
            batches += islice(stream, 4)
        outcome = "loaded"
    if outcome == "refused at set-up":
        return outcome
    whole = len(batches) + 3 * EPISODES
    for episode, start in np.ndindex(EPISODES, 3):
        with suppress_bad_data():
            batches.append(stream.sample(0, episode, 8 * start))
    assert all(batch[key].isfinite().all() for batch in batches for key in ("state", "action")), "not finite"
    return "loaded but for some windows" if outcome == "loaded" and len(batches) < whole else outcome


@contextmanager
def suppress_bad_data() -> Iterator[None]:
    try:
        yield
    except Outage:  # the storage is sound, and a run would wait for it in vain
        raise
    except CotrainError:
        pass


def serve(connection: Connection, job: Callable[..., str]) -> None:
    logging.disable(logging.WARNING)
    while True:
        arguments = connection.recv()
        try:
            connection.send((True, job(*arguments)))
        except Exception:  # noqa: BLE001 - finding these is the point
            connection.send((False, traceback.format_exc()))


class Supervisor:
    """Runs `job` in a child process, which is replaced when it hangs or dies."""

    def __init__(self, job: Callable[..., str]) -> None:
        self._job = job
        self._child: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def run(self, *arguments: object, timeout_s: float) -> tuple[bool, str]:
        """Whether the job returned, and its result or what went wrong."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._child = context.Process(target=serve, args=(theirs, self._job)), ours
            self._child[0].start()
            theirs.close()
        process, connection = self._child
        try:
            connection.send(arguments)
            if connection.poll(timeout_s):
                return connection.recv()
            failure = f"hung for {timeout_s:g} s"
        except (EOFError, ConnectionError):
            process.join()
            failure = f"crashed with exit code {process.exitcode}"
        self.close()
        return False, failure

    def close(self) -> None:
        if self._child:
            self._child[0].kill()
            self._child[0].join()
            self._child = None


def run_cases(cases: range, folder: Path, timeout_s: float, keep: bool) -> Counter[str]:
    originals, tokenizer = write_originals(folder), build_tokenizer(folder / "tokenizer", ["reach lift cube"])
    outcomes: Counter[str] = Counter()
    tried_with_worker = set()
    with closing(Supervisor(load)) as supervisor:
        for case in cases:
            # Sound datasets first: they must load, and imports and compiling then count against no case.
            for original in [] if supervisor.is_running else originals:
                if (result := supervisor.run(original, tokenizer, timeout_s=START_UP_S)[1]) != "loaded":
                    sys.exit(f"The sound dataset {original.name} does not load: {result}")
            original = originals[case % len(originals)]
            root = shutil.copytree(original, folder / f"case-{case}-{original.name}")
            damage = corrupt(root, random.Random(case))
            passed, result = supervisor.run(root, tokenizer, timeout_s=timeout_s)
            # A worker takes longer to start than ten cases to run, so it repeats only each dataset's first fault.
            if passed and result not in ("refused at set-up", "loaded") and original not in tried_with_worker:
                tried_with_worker.add(original)
                passed, again = supervisor.run(root, tokenizer, 1, timeout_s=timeout_s)
                if again != result:
                    passed, result = False, f"{result} without a worker, but with one: {again}"
            outcomes[result if passed else "FAILED"] += 1
            if not passed:
                print(f"Case {case}, {original.name}/{damage}\n{result}", flush=True)
            if not keep:
                shutil.rmtree(root)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", nargs="?", type=int, default=500, help="how many cases to run")
    parser.add_argument("--first", type=int, default=0, help="the first case; its number is its seed")
    parser.add_argument("--timeout", type=float, default=60, help="seconds after which a case counts as hung")
    parser.add_argument("--keep", action="store_true", help="leave the corrupted datasets on disk")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="cotrain-corrupt-"))
    os.environ["COTRAIN_CACHE"] = str(folder / "cache")
    try:
        outcomes = run_cases(range(options.first, options.first + options.count), folder, options.timeout, options.keep)
    finally:
        if options.keep:
            print(f"The datasets are in {folder}")
        else:
            shutil.rmtree(folder)
    print(f"{options.count} cases:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
