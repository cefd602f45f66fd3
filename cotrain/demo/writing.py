"""Write small datasets and a tokenizer, for the demo and for `cotrain.testing`. Reading never uses this."""

import json
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cotrain.text.tokenizer import FILE_NAME
from cotrain.video.encode import Encoding, write_video

_TEMPLATES = {
    "v2": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}
_CHUNK_SIZE = 1000

_CONTROLS = ["<pad>", "</s>", "<unk>"]


@dataclass(frozen=True)
class Episode:
    videos: Mapping[str, np.ndarray]  # by camera key: uint8 [frames, H, W, 3]
    columns: Mapping[str, np.ndarray]  # [rows, width]
    tasks: Sequence[str]  # one for each row


def write_dataset(
    root: Path,
    episodes: Sequence[Episode],
    *,
    version: str = "v2.1",
    fps: float = 15,
    encoding: Encoding | None = None,
    robot_type: str | None = None,
    dimension_names: Mapping[str, Sequence[str]] | None = None,
    modality: Mapping[str, Any] | None = None,
) -> Path:
    """Episodes are numbered from 0. In v3.0 they all share one table, and one video for each camera."""
    data_path, video_path = _TEMPLATES[version[:2]]
    tasks = {text: index for index, text in enumerate(dict.fromkeys(chain(*(episode.tasks for episode in episodes))))}
    firsts = np.cumsum([0] + [len(episode.tasks) for episode in episodes]).tolist()
    tables = [_table(episode, number, firsts[number], tasks, fps) for number, episode in enumerate(episodes)]
    groups = [range(len(episodes))] if version == "v3.0" else [range(at, at + 1) for at in range(len(episodes))]
    for group in groups:
        fields = {
            "episode_chunk": group[0] // _CHUNK_SIZE,
            "episode_index": group[0],
            "chunk_index": 0,
            "file_index": 0,
        }
        _write_tables(root / data_path.format(**fields), [tables[number] for number in group])
        for key in episodes[0].videos:
            frames = chain(*(episodes[number].videos[key] for number in group))
            write_video(root / video_path.format(video_key=key, **fields), frames, fps, encoding or Encoding())

    listed: list[dict[str, Any]] = [
        {"episode_index": number, "tasks": list(dict.fromkeys(episode.tasks)), "length": len(episode.tasks)}
        for number, episode in enumerate(episodes)
    ]
    task_rows = [{"task_index": index, "task": text} for text, index in tasks.items()]
    if version == "v3.0":
        rows = [row | pointers for row, pointers in zip(listed, _pointers(episodes, firsts, fps), strict=True)]
        _write_tables(root / "meta/episodes/chunk-000/file-000.parquet", [pa.Table.from_pylist(rows)])
        _write_tables(root / "meta/tasks.parquet", [pa.Table.from_pylist(task_rows)])
    else:
        _write_json(root / "meta/episodes.jsonl", listed)
        _write_json(root / "meta/tasks.jsonl", task_rows)
    info = {
        "codebase_version": version,
        "robot_type": robot_type,
        "fps": fps,
        "total_episodes": len(episodes),
        "total_frames": firsts[-1],
        "total_tasks": len(tasks),
        "chunks_size": _CHUNK_SIZE,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": data_path,
        "video_path": video_path,
        "features": _features(episodes[0], tables[0], dimension_names or {}),
    }
    _write_json(root / "meta/info.json", [info])
    if modality:
        _write_json(root / "meta/modality.json", [modality])
    return root


def _table(episode: Episode, number: int, first_row: int, tasks: Mapping[str, int], fps: float) -> pa.Table:
    rows = np.arange(len(episode.tasks))
    vectors = {
        name: pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])
        for name, values in episode.columns.items()
    }
    scalars = {
        "timestamp": (rows / fps).astype(np.float32),
        "frame_index": rows,
        "episode_index": np.full(len(rows), number),
        "index": first_row + rows,
        "task_index": np.array([tasks[text] for text in episode.tasks], np.int64),
    }
    return pa.table(vectors | scalars)


def _pointers(episodes: Sequence[Episode], firsts: list[int], fps: float) -> Iterable[dict[str, Any]]:
    frames = dict.fromkeys(episodes[0].videos, 0)
    for number, episode in enumerate(episodes):
        pointers: dict[str, Any] = {"dataset_from_index": firsts[number], "dataset_to_index": firsts[number + 1]}
        for prefix in ("data", "meta/episodes", *(f"videos/{key}" for key in frames)):
            pointers |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
        for key, video in episode.videos.items():
            pointers[f"videos/{key}/from_timestamp"] = frames[key] / fps
            frames[key] += len(video)
            pointers[f"videos/{key}/to_timestamp"] = frames[key] / fps
        yield pointers


def _features(episode: Episode, table: pa.Table, names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    axes = ["height", "width", "channels"]
    features: dict[str, Any] = {
        key: {"dtype": "video", "shape": video.shape[1:], "names": axes} for key, video in episode.videos.items()
    }
    for name in table.column_names:
        values = episode.columns[name] if name in episode.columns else table[name].to_numpy()[:, None]
        features[name] = {"dtype": str(values.dtype), "shape": values.shape[1:], "names": names.get(name)}
    return features


def _write_tables(path: Path, tables: Sequence[pa.Table]) -> None:
    """A row group for each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_json(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """A line for each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def write_clips(root: Path, clips: Iterable[tuple[np.ndarray, str]], fps: float, encoding: Encoding) -> Path:
    """A clip is its frames, uint8 [T, H, W, 3], and its caption."""
    for number, (frames, caption) in enumerate(clips):
        write_video(root / f"{number}.mp4", frames, fps, encoding)
        (root / f"{number}.txt").write_text(f"{caption}\n", encoding="utf-8")
    return root


def build_tokenizer(folder: Path, texts: Iterable[str]) -> Path:
    """It knows the words of `texts`, and spells out any others."""
    words = sorted({word for text in texts for word in text.split()})
    letters = ["▁", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces = [*_CONTROLS, *letters, *(f"▁{word}" for word in words)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], _CONTROLS.index("<unk>"), False))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(_CONTROLS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / FILE_NAME), pretty=False)
    return folder
