"""Painted clips, and the lists and tars that hold them."""

import io
import json
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cotrain.testing import write_video
from tests.painted import FAST, paint


@cache
def clip_bytes(number, frames=20, fps=10, size=(24, 32)):
    with tempfile.TemporaryDirectory() as folder:
        write_video(path := Path(folder, "a.mp4"), [paint(row, number, 0, *size) for row in range(frames)], fps, FAST)
        return path.read_bytes()


def write_files(root, files):
    """A value is a clip's number, bytes, text, or what to store as JSON, JSON lines or parquet."""
    for name, value in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, int | bytes | str):
            path.write_bytes(clip_bytes(value) if isinstance(value, int) else as_bytes(value))
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(value), path)
        else:
            path.write_text("\n".join(map(json.dumps, value if path.suffix == ".jsonl" else [value])))
    return root


def as_bytes(value):
    return value.encode() if isinstance(value, str) else value


def write_tar(path, members):
    """A value is the member's bytes, or the name of the member that it is a hard link to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, value in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(value, str):
                member.type, member.linkname = tarfile.LNKTYPE, value
            else:
                member.size = len(value)
            tar.addfile(member, io.BytesIO(as_bytes(value)))
    return path


def write_lists(root):
    """One clip, and a list of it in each form. Returns the lists."""
    rows = [{"video": "a.mp4", "start": 0.5, "end": 1.5, "caption": "wave", "score": 1}] * 2
    narrations = [{"timestamp_sec": 0.5, "narration_text": "wave"}] * 2
    lists = {
        "commas.csv": 'video,start,end,caption\na.mp4,00:00:00.50,1.5,"wave, twice"\nA,,,nod\n',
        "sheet.csv": "Clips;;\r\n\r\nVideo;Start Frame;Caption\r\na.mp4;2;wave\r\n".encode("utf-16"),
        "rows.json": rows,
        "narrations.json": {"a": {"narration_pass_1": {"narrations": narrations}, "status": "complete"}},
        "captions.json": {"a.mp4": ["wave", "greet"]},
        "windows.jsonl": [{"vision_path": "a.mp4", "t2w_windows": [{"start_frame": 1, "end_frame": 9, "text": "a"}]}],
        "rows.parquet": rows,
        "videos.txt": "a.mp4\na.mp4\n",
    }
    write_files(root, {"a.mp4": 0, "prompts.txt": "wave\nnod\n", **lists})
    return [root / name for name in lists]
