"""Turn a painted dataset into one as people really write them."""

import json
import struct
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.painted import paint

FRONT = "observation.images.front"
V3_EPISODES = "meta/episodes/chunk-000/file-000.parquet"
V3_TABLE = "data/chunk-000/file-000.parquet"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def table_path(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def video_path(root, episode, camera=FRONT):
    return root / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4"


def shared_video_path(root, file=0, camera=FRONT):
    return root / f"videos/{camera}/chunk-000/file-{file:03d}.mp4"


def edit_info(root, features=None, **changes):
    """A feature of None is removed."""
    path = root / "meta/info.json"
    info = json.loads(path.read_bytes()) | changes
    info["features"] = {key: value for key, value in (info["features"] | (features or {})).items() if value}
    path.write_text(json.dumps(info))


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def edit_table(path, changes):
    """Each change is a column's new values, a function of the table that gives them, or None to remove it."""
    table = pq.read_table(path)
    columns = {name: table[name] for name in table.column_names}
    columns |= {name: values(table) if callable(values) else values for name, values in changes.items()}
    pq.write_table(pa.table({name: values for name, values in columns.items() if values is not None}), path)


def edit_tables(root, changes):
    for path in sorted(root.glob("data/*/*.parquet")):
        edit_table(path, changes)


def pictures(episode, count, camera=0, **size):
    return [paint(frame, episode, camera, **size) for frame in range(count)]


def encode(path, frames, *, rate=15, ticks=None, codec="libx264", pixels="yuv420p", options=(), **extras):
    """`frames` are RGB arrays or ready frames, and `ticks` their times in 1/90,000 s.

    `extras` are `audio`, the `muxer`'s options, the `tags` to set on the encoder, and in place of `ticks` the times in
    frames: the `first` one's, or all `slots`.
    """
    frames = [av.VideoFrame.from_ndarray(one, format="rgb24") if isinstance(one, np.ndarray) else one for one in frames]
    rate = Fraction(rate).limit_denominator(1001)
    settings = {
        "libx264": {"preset": "veryfast", "crf": "18"},
        "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1"},
        "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
    }.get(codec, {})
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=extras.get("muxer", {})) as container:
        sound = container.add_stream("aac", 8000, layout="mono") if extras.get("audio") else None
        stream = container.add_stream(codec, rate, {"g": "8", "threads": "1"} | settings | dict(options))
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, pixels
        tick = stream.codec_context.time_base = 1 / rate if ticks is None else Fraction(1, 90_000)
        for name, value in extras.get("tags", {}).items():
            setattr(stream.codec_context, name, value)
        slots = extras.get("slots", extras.get("first", 0) + np.arange(len(frames)))
        for frame, time in zip(frames, slots if ticks is None else ticks, strict=True):
            frame.pts, frame.time_base = int(time), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), format="fltp", layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode(None)])


def encode_turned(path, frames, *, quarter_turns=0, mirrored=False, **settings):
    """An MP4 as a phone writes it: players show `frames`, by mirroring what is stored and then turning it clockwise."""
    stored = [np.rot90(frame, quarter_turns)[:, :: -1 if mirrored else 1] for frame in frames]
    encode(path, [np.ascontiguousarray(frame) for frame in stored], **settings)
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][quarter_turns]
    side = -1 if mirrored else 1
    matrix = [one << 16 for one in (side * cos, side * sin, 0, -sin, cos, 0, 0, 0)] + [1 << 30]
    content = bytearray(path.read_bytes())
    struct.pack_into(">9i", content, content.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(content)


def remux(source, path, change=lambda number, packet: packet):
    """Copy a video into another container. `change` returns a packet, new bytes for it, or None to leave it out."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        if path.suffix == ".avi" and stream.name == "h264":
            stream.codec_context.codec_tag = "avc1"  # as `ffmpeg -c copy` leaves it
        for number, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            changed = change(number, packet)
            if isinstance(changed, bytes):
                changed = av.Packet(changed)
                for name in ("time_base", "pts", "dts", "duration", "is_keyframe"):
                    setattr(changed, name, getattr(packet, name))
            if changed is not None:
                changed.stream = stream
                new.mux(changed)


def contents(root):
    """Every file's bytes and every folder, to show that nothing was written."""
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}
