"""Seeking gives the pixels that decoding from the start gives."""

import av
import numpy as np
import pytest

from cotrain.media.clip import Clip, YuvMatrix
from cotrain.media.decoding import read_frames
from cotrain.media.timeline import Alignment
from cotrain.render.painting import to_rgb
from cotrain.storage.folder import local_file
from tests.reading.editing import encode

X265 = "log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0:bframes=3"
CODECS = {
    "H.264": ("libx264", {"bf": "0"}),
    "H.264 with B-frames": ("libx264", {"x264-params": "bframes=3:b-adapt=0:b-pyramid=normal:ref=4"}),
    "H.264 with open groups": ("libx264", {"x264-params": "bframes=3:b-adapt=0:open-gop=1:scenecut=0"}),
    "HEVC with open groups": ("libx265", {"x265-params": f"{X265}:open-gop=1"}),
    "HEVC": ("libx265", {"x265-params": f"{X265}:open-gop=0"}),
    "MPEG-4": ("mpeg4", {}),
    "MPEG-4 with B-frames": ("mpeg4", {"bf": "2"}),
    "AV1": ("libsvtav1", {}),
}


def moving_texture(rng, count):
    texture = rng.integers(0, 256, (16, 48, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    return [np.ascontiguousarray(texture[:, shift : shift + 64]) for shift in range(count)]


def decoded_from_the_start(path):
    with av.open(str(path)) as container:
        planes = np.stack([frame.to_ndarray().reshape(-1) for frame in container.decode(video=0)])
    return to_rgb(Clip(planes, 64, 64, np.arange(len(planes)), YuvMatrix(0.299, 0.114, False)))


def sought(path, frames):
    return to_rgb(read_frames(local_file(path), lambda _: Alignment(frames, np.ones(len(frames), bool), None)).clip)


@pytest.mark.parametrize("kind", CODECS)
def test_seeking_is_decoding_from_the_start(tmp_path, kind):
    codec, options = CODECS[kind]
    rng = np.random.default_rng(list(CODECS).index(kind))
    for interval in (2, 7, 250) if codec == "libsvtav1" else (1, 2, 5, 7, 12, 30, 250):
        count, rate = int(rng.integers(30, 70)), float(rng.choice([1, 5, 15, 30_000 / 1001, 30, 50]))
        first, path = int(rng.choice([0, 1, 100])), tmp_path / f"{interval}.{rng.choice(['mp4', 'mp4', 'mkv'])}"
        encode(
            path,
            moving_texture(rng, count),
            codec=codec,
            rate=rate,
            first=first,
            options=options | {"g": str(interval)},
        )
        expected = decoded_from_the_start(path)
        assert len({frame.tobytes() for frame in expected}) == count
        for start in range(count):
            frames = np.arange(start, count, rng.integers(1, 12))[: rng.integers(1, 9)]
            assert np.array_equal(sought(path, frames), expected[frames]), (path.name, rate, first, frames)
