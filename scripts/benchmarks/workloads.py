"""Build the benchmarks' datasets from the footage of a DROID-like v2 dataset, such as droid_mini.

All are LeRobot v3.0, the only format that the lerobot package still reads, with DROID's columns and cameras.
"""

import json
import shutil
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cotrain.testing import Episode, write_dataset
from cotrain.video.encode import Encoding, write_video

FPS = 15
EPISODES = 36
CAMERAS = [f"observation.images.{name}_left" for name in ("exterior_image_1", "exterior_image_2", "wrist_image")]
H264 = Encoding(quality=23, options={"bf": "0", "sc_threshold": "0"})
AV1 = Encoding("libsvtav1", keyframe_interval=2, quality=30)  # LeRobot's defaults
_LISTING = "meta/episodes/chunk-000/file-000.parquet"


@dataclass(frozen=True)
class Workload:
    title: str
    encoding: Encoding | None = None  # None keeps the footage as it is
    size: tuple[int, int] = (180, 320)
    episodes_per_file: int = 1
    episodes: int = EPISODES
    stretch: int = 1  # how many times as long an episode is


WORKLOADS = {
    "h264": Workload("H.264, 180×320"),
    "av1": Workload("AV1, 180×320", AV1, episodes_per_file=EPISODES),
    "av1_vga": Workload("AV1, 480×640", AV1, (480, 640), episodes_per_file=EPISODES),
    "h264_short": Workload("H.264, episodes as they are", H264),
    "h264_long": Workload("H.264, episodes ten times as long", H264, stretch=10),
    "av1_hour": Workload("AV1, files of an hour", AV1, episodes_per_file=204, episodes=204),
}


def build(name: str, footage: Path, folder: Path) -> Path:
    """The workload's dataset, built unless it is there already."""
    root, workload = folder / name, WORKLOADS[name]
    if (root / "done").exists():
        return root
    shutil.rmtree(root, ignore_errors=True)
    tables = [pq.read_table(path) for path in sorted(footage.glob("data/*/*.parquet"))]
    sources = list(islice(cycle(range(len(tables))), workload.episodes))
    episodes = [_episode(tables[source], source, workload.stretch) for source in sources]
    write_dataset(root, episodes, version="v3.0", fps=FPS)
    shutil.copyfile(footage / "meta/modality.json", root / "meta/modality.json")

    listing = pq.read_table(root / _LISTING)
    lengths = listing["length"].to_numpy()
    files = np.arange(len(sources)) // workload.episodes_per_file
    stops = np.concatenate([lengths[files == file].cumsum() for file in np.unique(files)])
    for camera in CAMERAS:
        clips = [_clip(path, workload, folder) for path in sorted(footage.glob(f"videos/*/{camera}/*.mp4"))]
        for file in np.unique(files):
            members = [clips[sources[at]] for at in np.flatnonzero(files == file)]
            _concatenate(members, root / f"videos/{camera}/chunk-000/file-{file:03d}.mp4")
        places = {
            "chunk_index": 0 * files,
            "file_index": files,
            "from_timestamp": (stops - lengths) / FPS,
            "to_timestamp": stops / FPS,
        }
        for key, values in places.items():
            listing = listing.append_column(f"videos/{camera}/{key}", pa.array(values))
    pq.write_table(listing, root / _LISTING)
    _declare_cameras(root, workload.size)
    (root / "done").touch()
    return root


def build_many_files(count: int, footage: Path, folder: Path) -> Path:
    """A v2.0 dataset with a table and three videos for each episode, all of them links to the footage's own."""
    root = folder / f"episodes_{count}"
    if (root / "done").exists():
        return root
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(footage / "meta", root / "meta", copy_function=shutil.copyfile)
    listed = [json.loads(line) for line in (footage / "meta/episodes.jsonl").read_text().splitlines()]
    with (root / "meta/episodes.jsonl").open("w") as file:
        for number in range(count):
            source, chunk = number % len(listed), f"chunk-{number // 1000:03d}"
            file.write(json.dumps(listed[source] | {"episode_index": number}) + "\n")
            for kind, inner, ending in [("data", "", "parquet"), *(("videos", camera, "mp4") for camera in CAMERAS)]:
                link = root / kind / chunk / inner / f"episode_{number:06d}.{ending}"
                if number % 1000 == 0:
                    link.parent.mkdir(parents=True)
                link.symlink_to(footage / kind / "chunk-000" / inner / f"episode_{source:06d}.{ending}")
    (root / "done").touch()
    return root


def build_many_episodes(count: int, footage: Path, folder: Path) -> Path:
    """A v3.0 dataset of one-second episodes, a thousand to a file. Every video is a link to one hour-long file."""
    root, hour = folder / f"shared_episodes_{count}", build("av1_hour", footage, folder)
    if (root / "done").exists():
        return root
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(hour / "meta", root / "meta")
    rows = pq.read_table(hour / "data/chunk-000/file-000.parquet").slice(0, 1000 * FPS)
    ids = np.arange(count)
    listing = {"episode_index": ids, "length": np.full(count, FPS)}
    for prefix in ("data", *(f"videos/{camera}" for camera in CAMERAS)):
        listing |= {f"{prefix}/chunk_index": 0 * ids, f"{prefix}/file_index": ids // 1000}
        (root / prefix / "chunk-000").mkdir(parents=True)
    for camera in CAMERAS:
        listing |= {f"videos/{camera}/from_timestamp": ids % 1000.0, f"videos/{camera}/to_timestamp": ids % 1000.0 + 1}
    pq.write_table(pa.table(listing), root / _LISTING)
    for file in range(-(-count // 1000)):
        numbers = pa.array(file * 1000 + np.arange(len(rows)) // FPS)
        table = rows.drop_columns(["episode_index", "frame_index"]).append_column("episode_index", numbers)
        pq.write_table(table, root / f"data/chunk-000/file-{file:03d}.parquet")
        for camera in CAMERAS:
            (root / f"videos/{camera}/chunk-000/file-{file:03d}.mp4").symlink_to(
                hour / f"videos/{camera}/chunk-000/file-000.mp4"
            )
    (root / "done").touch()
    return root


def _episode(table: pa.Table, source: int, stretch: int) -> Episode:
    columns = {
        name: np.tile(np.array(table[name].to_pylist(), np.float32), (stretch, 1))
        for name in ("observation.state", "action")
    }
    return Episode({}, columns, [f"Put object number {source} in the sink"] * (len(table) * stretch))


def _clip(path: Path, workload: Workload, folder: Path) -> Path:
    """One episode's video in the workload's encoding. Copies of it are episodes in their own right to every loader."""
    if workload.encoding is None:
        return path
    height, width = workload.size
    clip = folder / "clips" / f"{workload.encoding.codec}_{height}_{workload.stretch}" / path.parent.name / path.name
    if not clip.exists():
        with av.open(str(path)) as container:
            frames = [
                frame.to_ndarray(height=height, width=width, format="rgb24") for frame in container.decode(video=0)
            ]
        write_video(
            partial := clip.with_suffix(".partial.mp4"), chain(*[frames] * workload.stretch), FPS, workload.encoding
        )
        partial.rename(clip)
    return clip


def _concatenate(clips: list[Path], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as output:
        stream, offset = None, 0
        for clip in clips:
            with av.open(str(clip)) as container:
                source = container.streams.video[0]
                stream = stream or output.add_stream_from_template(source, opaque=True)
                for packet in container.demux(source):
                    if packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                        output.mux(packet)
                offset += source.duration


def _declare_cameras(root: Path, size: tuple[int, int]) -> None:
    info = json.loads((root / "meta/info.json").read_text())
    feature = {"dtype": "video", "shape": [*size, 3], "names": ["height", "width", "channels"]}
    info["features"] |= dict.fromkeys(CAMERAS, feature)
    (root / "meta/info.json").write_text(json.dumps(info))
