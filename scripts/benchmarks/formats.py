"""What a sample costs in each format, against bare decoding plus the kernel; and two workers against one.

The footage is stored in each format, and read by the real stream at the default window and canvas. Bare decoding is
the library alone on the same frames: PyAV for video and for JPEGs that are in memory, and h5py for arrays.
A second table gives the CPU of a cold and a warm set-up with ten times the episodes.
"""

import io
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

import av
import h5py
import numpy as np
import psutil
from PIL import Image
from running import in_turns, parser, spread
from workers import take, two_against_one

from cotrain import CotrainStream
from cotrain.loader.sample import SampleLoader
from cotrain.recipe.loading import load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.render.canvas import paint_canvas
from cotrain.samples.window import draft_sample
from cotrain.video.encode import Encoding, write_video

sys.path.insert(0, str(Path(__file__).parents[2]))  # for the tests' writers

FPS, LENGTH, EPISODES = 15, 192, 2
BATCH, WARM_UP, TIMED = 4, 8, 32
TIMED_WITH_WORKERS, WARM_UP_WITH_WORKERS = 256, 32
SPECKS, IN_A_SHARD = np.zeros((LENGTH, 8, 8, 3), np.uint8), 50

Footage = dict[str, np.ndarray]  # by camera: uint8 [LENGTH, H, W, 3]
Decode = Callable[[np.ndarray], None]  # these rows of every camera


def read_footage(root: Path) -> Footage:
    footage = {}
    for camera in sorted((root / "videos/chunk-000").iterdir()):
        with av.open(str(min(camera.iterdir()))) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), LENGTH)]
        footage[camera.name.rpartition(".")[2]] = np.array(list(islice(cycle(frames), LENGTH)))
    return footage


def motion() -> np.ndarray:
    return np.random.default_rng(0).normal(size=(LENGTH, 14)).cumsum(axis=0).astype(np.float32)


def jpegs(frames: np.ndarray) -> list[bytes]:
    contents = []
    for frame in frames:
        Image.fromarray(frame).save(content := io.BytesIO(), "JPEG", quality=95)
        contents.append(content.getvalue())
    return contents


def repeat(first: Path) -> None:
    for number in range(1, EPISODES):
        os.link(first, first.with_stem(f"episode_{number}"))


def write_videos(root: Path, footage: Footage) -> None:
    write_video(root / "episode_0.mp4", next(iter(footage.values())), FPS, Encoding(quality=23))
    (root / "episode_0.txt").write_text("put the marker in the cup")
    repeat(root / "episode_0.mp4")
    repeat(root / "episode_0.txt")


def hdf5_writer(stored: Callable[[np.ndarray], dict]) -> Callable[[Path, Footage], None]:
    def write(root: Path, footage: Footage) -> None:
        from tests.formats.hdf5_files import write_hdf5

        pictures = {f"observations/images/{camera}": stored(frames) for camera, frames in footage.items()}
        repeat(write_hdf5(root / "episode_0.hdf5", {**pictures, "observations/qpos": motion(), "action": motion()}))

    return write


def padded_jpegs(frames: np.ndarray) -> dict:
    from tests.formats.hdf5_files import padded

    values = padded(jpegs(frames))
    return {"data": values, "chunks": (1, values.shape[1])}


def write_records(root: Path, footage: Footage) -> None:
    from tests.formats.rlds_writing import simple_episode, write_rlds

    write_rlds(root, [simple_episode(footage, motion(), motion(), "put the marker in the cup", "jpeg")] * EPISODES)


def by_pyav(root: Path, footage: Footage) -> Decode:
    def decode(rows: np.ndarray) -> None:
        with av.open(str(root / "episode_0.mp4")) as container:
            container.streams.video[0].thread_count = 1
            for _ in islice(container.decode(video=0), rows[-1] + 1):  # its only keyframe is the first
                pass

    return decode


def by_mjpeg(root: Path, footage: Footage) -> Decode:
    cameras = [jpegs(frames) for frames in footage.values()]

    def decode(rows: np.ndarray) -> None:
        for contents in cameras:
            decoder = av.CodecContext.create("mjpeg", "r")
            decoder.thread_count = 1
            for row in rows:
                decoder.decode(av.Packet(contents[row]))

    return decode


def by_h5py(root: Path, footage: Footage) -> Decode:
    def decode(rows: np.ndarray) -> None:
        with h5py.File(root / "episode_0.hdf5") as file:
            for array in file["observations/images"].values():
                array[rows[0] : rows[-1] + 1]

    return decode


@dataclass(frozen=True)
class Case:
    write: Callable[[Path, Footage], None]
    bare: Callable[[Path, Footage], Decode]
    fps: float | None = FPS


CASES = {
    "videos": Case(write_videos, by_pyav, fps=None),
    "hdf5-raw": Case(hdf5_writer(lambda frames: {"data": frames, "chunks": (1, *frames.shape[1:])}), by_h5py),
    "hdf5-gzip": Case(hdf5_writer(lambda frames: {"data": frames, "compression": "gzip"}), by_h5py),
    "hdf5-jpeg": Case(hdf5_writer(padded_jpegs), by_mjpeg),
    "rlds": Case(write_records, by_mjpeg),
}


def cpu_s() -> float:
    """Of this process and all below it, such as the one that runs h5py."""
    running = sum(sum(one.cpu_times()[:2]) for one in psutil.Process().children(recursive=True))
    return time.process_time() + sum(os.times()[2:4]) + running


def streamed(recipe: Mixture) -> float:
    """CPU milliseconds for a sample."""
    with CotrainStream(recipe, rank=0, world_size=1) as stream:
        take(stream, WARM_UP)
        began = cpu_s()
        take(stream, TIMED)
        return 1000 * (cpu_s() - began) / TIMED


def bare(recipe: Mixture, decode: Decode) -> tuple[float, float]:
    """CPU milliseconds for a sample: to decode the timed samples' frames, and to paint."""
    with CotrainStream(recipe, rank=0, world_size=1) as stream:
        loader, sampler = SampleLoader(stream.mixture), stream.mixture.sampler()
    indices = [sampler[position] for position in range(WARM_UP, WARM_UP + TIMED)]
    drafts = [draft_sample(loader.mixture, index, is_stored=False) for index in indices]
    clips, canvas = (
        loader.read_views(indices[0], drafts[0].scene, drafts[0].rows)[0],
        loader.new_canvases(indices[0]).images,
    )
    paint_canvas(drafts[0].scene, clips, canvas)  # which touches the memory
    began = time.process_time()
    for draft in drafts:
        decode(np.unique(draft.rows))
    decoded = time.process_time()
    for draft in drafts:
        paint_canvas(draft.scene, clips, canvas)
    return 1000 * (decoded - began) / TIMED, 1000 * (time.process_time() - decoded) / TIMED


def measure(name: str, root: Path, footage: Footage, tokenizer: str, repeats: int, with_workers: bool) -> str:
    case = CASES[name]
    if not (done := root.with_suffix(".done")).exists():
        shutil.rmtree(root, ignore_errors=True)
        case.write(root, footage)
        done.touch()
    keys = {
        "datasets": [{"path": str(root), "fps": case.fps}],
        "tokenizer": tokenizer,
        "batch_size": BATCH,
        "frame_cache_mb": 0,
    }
    recipe = load_mixture(keys, {"num_workers": 0})
    decode = case.bare(root, footage)
    results = in_turns({"cotrain": lambda: streamed(recipe), "bare": lambda: bare(recipe, decode)}, repeats)
    ratios = [ours / sum(theirs) for ours, theirs in zip(results["cotrain"], results["bare"], strict=True)]
    cells = [f"{np.median(values):.1f}" for values in (results["cotrain"], *zip(*results["bare"], strict=True))]
    speed_up = two_against_one(load_mixture(keys), TIMED_WITH_WORKERS, WARM_UP_WITH_WORKERS) if with_workers else ""
    return f"| {name} | {' | '.join(cells)} | {spread(ratios, 2)} | {speed_up} |"


def many_files(root: Path, count: int) -> None:
    from tests.formats.hdf5_files import write_episode

    first = write_episode(root / "episode_0.hdf5", {"top": SPECKS}, motion(), motion(), "wave")
    for number in range(1, count):
        os.link(first, first.with_stem(f"episode_{number}"))


def many_groups(root: Path, count: int) -> None:
    from tests.formats.hdf5_files import write_hdf5

    arrays = {"obs/agentview_image": SPECKS, "obs/robot0_eef_pos": motion()[:, :3], "actions": motion()}
    write_hdf5(root / "image.hdf5", {f"data/demo_{n}/{key}": one for n in range(count) for key, one in arrays.items()})


def many_records(root: Path, count: int) -> None:
    from tests.formats.rlds_writing import simple_episode, write_rlds

    write_rlds(root, [simple_episode(SPECKS, motion(), motion(), "wave", "jpeg")] * IN_A_SHARD, IN_A_SHARD)
    shards, info = count // IN_A_SHARD, json.loads((root / "dataset_info.json").read_text())
    first = next(root.glob("*.tfrecord-*")).rename(root / "unlisted")
    for shard in range(shards):
        os.link(first, root / f"{info['name']}-train.tfrecord-{shard:05}-of-{shards:05}")
    info["splits"][0]["shardLengths"] *= shards
    (root / "dataset_info.json").write_text(json.dumps(info))


SCALED = {"hdf5-files": many_files, "hdf5-groups": many_groups, "rlds-shards": many_records}


def set_up(name: str, count: int, folder: Path, tokenizer: str) -> tuple[float, float]:
    """CPU seconds to the first batch: with an empty cache, and again."""

    def first_batch() -> float:
        began = cpu_s()
        with CotrainStream(recipe, rank=0, world_size=1) as stream:
            next(iter(stream))
        return cpu_s() - began

    with tempfile.TemporaryDirectory(dir=folder) as root, mock.patch.dict(os.environ, COTRAIN_CACHE=f"{root}/cache"):
        SCALED[name](Path(root, "data"), count)
        recipe = load_mixture({"datasets": [{"path": f"{root}/data", "fps": FPS}], "tokenizer": tokenizer})
        recipe = recipe.with_changes(num_workers=0, batch_size=1)
        return first_batch(), first_batch()


def measure_scale(name: str, count: int, folder: Path, tokenizer: str) -> str:
    set_up(name, IN_A_SHARD, folder, tokenizer)  # imports would flatter the ratio
    few, many = (set_up(name, episodes, folder, tokenizer) for episodes in (count, 10 * count))
    cells = [f"{small:.2f}, {large:.2f} | {large / small:.1f}" for small, large in zip(few, many, strict=True)]
    return f"| {name} | {count:,}, {10 * count:,} | {' | '.join(cells)} |"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=[*CASES, *SCALED], default=[*CASES, *SCALED])
    arguments.add_argument("--episodes", type=int, default=300, help="the smaller count, for the second table")
    arguments.add_argument("--no-workers", action="store_true", help="leave out the part that needs idle cores")
    arguments.set_defaults(repeats=1)
    given = arguments.parse_args()
    logging.disable(logging.WARNING)
    given.folder.mkdir(parents=True, exist_ok=True)
    footage = read_footage(given.footage)
    print(
        "| Format | CPU ms a sample | Bare decoding | Kernel | Ratio (target 1.5) | Two workers to one (target 1.8) |"
    )
    print("|---|---|---|---|---|---|")
    for name in filter(CASES.__contains__, given.only):
        root = given.folder / "formats" / name
        print(measure(name, root, footage, given.tokenizer, given.repeats, not given.no_workers), flush=True)
    print("\n| Format | Episodes | Cold set-up, CPU s | Ratio (target 10) | Warm set-up, CPU s | Ratio |")
    print("|---|---|---|---|---|---|")
    for name in filter(SCALED.__contains__, given.only):
        print(measure_scale(name, given.episodes, given.folder, given.tokenizer), flush=True)


if __name__ == "__main__":
    main()
