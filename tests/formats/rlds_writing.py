"""Write small RLDS datasets as TensorFlow Datasets does, sharing no code with the reader."""

import io
import json
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

_CRC_TABLE = list(range(256))
for _ in range(8):
    _CRC_TABLE = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in _CRC_TABLE]


@dataclass
class Pictures:
    """[T, H, W, C] as an `Image` feature: uint8, or with one channel uint16 or float32."""

    frames: np.ndarray
    format: str = "png"


@dataclass
class Encoded:
    """A list of arrays as a tensor with the encoding `bytes` or `zlib`. `shape` has -1 where they differ."""

    steps: list
    encoding: str
    shape: tuple | None = None


@dataclass
class Ragged:
    """A sequence within each step: a list of lists of floats, or of texts."""

    steps: list


def simple_episode(frames, state, action, text, picture_format="png"):
    """`frames` is uint8 [T, H, W, 3], or a dict of those by camera. `text` is one, or one for each step.

    Its columns are `observation.state` and `action`, its camera `image`, and its text `language_instruction`.
    """
    cameras = frames if isinstance(frames, dict) else {"image": frames}
    pictures = {name: Pictures(np.asarray(shown), picture_format) for name, shown in cameras.items()}
    steps = {
        "is_first": np.arange(len(state)) == 0,
        "observation": {**pictures, "state": np.asarray(state, np.float32)},
        "action": np.asarray(action, np.float32),
        "language_instruction": [text] * len(state) if isinstance(text, str) else list(text),
    }
    return {"steps": steps}


def write_rlds(root, episodes, per_shard=2, name="painted", template=None):
    """`episodes` is a list of trees such as `simple_episode` gives, or a dict of such lists by split."""
    root.mkdir(parents=True, exist_ok=True)
    splits = []
    for split, own in (episodes if isinstance(episodes, dict) else {"train": episodes}).items():
        shards = [own[start : start + per_shard] for start in range(0, len(own), per_shard)]
        splits.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
        if template:
            splits[-1]["filepathTemplate"] = template
        for index, shard in enumerate(shards):
            words = {"DATASET": name, "SPLIT": split, "FILEFORMAT": "tfrecord", "SHARD_INDEX": f"{index:05}"}
            pattern = template or "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
            path = root / pattern.format(**words, SHARD_X_OF_Y=f"{index:05}-of-{len(shards):05}")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(b"".join(framed(example(episode)) for episode in shard))
    (root / "features.json").write_text(json.dumps(_described(own[0], "", {})))
    info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    (root / "dataset_info.json").write_text(json.dumps(info))
    return root


def example(episode):
    lists = {}
    _described(episode, "", lists)
    keys = sorted(lists, key=lambda key: zlib.crc32(key.encode()))  # the real order is arbitrary too
    return _field(1, b"".join(_field(1, _field(1, key.encode()) + _field(2, lists[key])) for key in keys))


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def _described(value, key, lists):
    """The node of features.json. The stored lists are put into `lists`."""
    per_step = key.startswith("steps/")
    if isinstance(value, dict):
        below = {name: _described(child, f"{key}/{name}".lstrip("/"), lists) for name, child in value.items()}
        node = {"featuresDict": {"features": below}}
        return {"sequence": {"feature": node, "length": "-1"}} if key == "steps" else node
    if isinstance(value, Pictures):
        lists[key] = _strings(_picture(frame, value.format) for frame in value.frames)
        return {"image": _tensor(value.frames.dtype, value.frames.shape[1:])}
    if isinstance(value, Encoded):
        shape, raw = value.shape or value.steps[0].shape, [step.tobytes() for step in value.steps]
        if shape.count(-1) > 1:
            lists[f"{key}/shape"] = _numbers(np.array([step.shape for step in value.steps]))
            key += "/value"
        lists[key] = _strings(map(zlib.compress, raw) if value.encoding == "zlib" else raw)
        return {"tensor": {**_tensor(value.steps[0].dtype, shape), "encoding": value.encoding}}
    if isinstance(value, Ragged):
        lists[f"{key}/ragged_row_lengths_0"] = _numbers(np.array([len(step) for step in value.steps]))
        node = _described([item for step in value.steps for item in step], f"{key}/ragged_flat_values", lists)
        return {"sequence": {"feature": node, "length": "-1"}}
    if (value := np.asarray(value)).dtype.kind == "U":
        lists[key] = _strings(str(text).encode() for text in value.reshape(-1))
        return {"text": {}}
    lists[key] = _numbers(value)
    return {"tensor": {**_tensor(value.dtype, value.shape[per_step:]), "encoding": "none"}}


def _tensor(dtype, shape):
    return {"dtype": dtype.name, "shape": {"dimensions": [str(side) for side in shape]} if shape else {}}


def _picture(frame, format):
    frame = np.ascontiguousarray(frame).view(np.uint8) if frame.dtype == np.float32 else frame
    Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame).save(file := io.BytesIO(), format, quality=95)
    return file.getvalue()


def _strings(items):
    return _field(1, b"".join(_field(1, item) for item in items))


def _numbers(values):
    if values.dtype.kind == "f":
        kind, packed = 2, values.astype("<f4").tobytes()
    else:
        kind, packed = 3, b"".join(_varint(int(value) % 2**64) for value in values.reshape(-1).tolist())
    return _field(kind, _field(1, packed) if packed else b"")


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _checksum(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
