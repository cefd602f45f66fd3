"""Seeking gives the pixels that decoding from the start gives."""

import zlib

import av
import numpy as np
import pytest

from cotrain.formats import DataFault
from cotrain.storage.local import local_file
from cotrain.video.align import Alignment
from cotrain.video.decode import read_frames
from tests.reading.editing import encode, remux

X265 = "log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0:bframes=3"
CODECS = {
    "H.264": ("libx264", {"bf": "0"}),
    "H.264 with B-frames": ("libx264", {"x264-params": "bframes=3:b-adapt=0:b-pyramid=normal:ref=4"}),
    "H.264 with open groups": ("libx264", {"x264-params": "bframes=3:b-adapt=0:open-gop=1:scenecut=0"}),
    "H.264 with intra-refresh": ("libx264", {"x264-params": "bframes=0:intra-refresh=1:scenecut=0"}),
    "H.264 with intra-refresh and B-frames": ("libx264", {"x264-params": "bframes=2:intra-refresh=1:scenecut=0"}),
    "HEVC with open groups": ("libx265", {"x265-params": f"{X265}:open-gop=1"}),
    "HEVC": ("libx265", {"x265-params": f"{X265}:open-gop=0"}),
    "HEVC with intra-refresh": ("libx265", {"x265-params": f"{X265}:intra-refresh=1"}),
    "MPEG-4": ("mpeg4", {}),
    "MPEG-4 with B-frames": ("mpeg4", {"bf": "2"}),
    "AV1": ("libsvtav1", {}),
    "VP9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8"}),
}
CONTAINERS = ["mp4", "mov", "fragments.mp4", "mkv", "webm", "avi", "remuxed.avi", "from_avi.mp4"]
INTERVALS = (1, 2, 5, 7, 12, 30, 250)


def holds(container, codec):
    if codec in ("libsvtav1", "libvpx-vp9"):
        return container in ("mp4", "fragments.mp4", "mkv", "webm")
    return container != "webm" and not (codec == "libx265" and "avi" in container)  # PyAV will not write that


def moving_texture(rng, count):
    texture = rng.integers(0, 256, (16, 48, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    return [np.ascontiguousarray(texture[:, shift : shift + 64]) for shift in range(count)]


def write(path, frames, **settings):
    """As the file's name says."""
    if source := {"remuxed": "mp4", "from_avi": "avi"}.get(path.stem.partition(".")[2]):
        encode(original := path.with_name(f"original.{source}"), frames, **settings)
        remux(original, path)
    else:
        muxer = {"movflags": "frag_keyframe+empty_moov"} if "fragments" in path.name else {}
        encode(path, frames, muxer=muxer, **settings)


def decoded_from_the_start(path):
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return np.stack([frame.to_ndarray().reshape(-1) for frame in container.decode(video=0)])


def sought(path, frames):
    clip = read_frames(local_file(path), lambda _: Alignment(frames, np.ones(len(frames), bool), None)).clip
    return clip.pixels[clip.order]


@pytest.mark.parametrize(
    ("kind", "container"), [(kind, name) for kind in CODECS for name in CONTAINERS if holds(name, CODECS[kind][0])]
)
def test_seeking_is_decoding_from_the_start(tmp_path, kind, container):
    codec, options = CODECS[kind]
    rng = np.random.default_rng(zlib.crc32(f"{kind} {container}".encode()))
    intervals = rng.permutation(INTERVALS[2:] if "refresh" in kind else INTERVALS).tolist()
    for is_variable, interval in zip((False, True), intervals, strict=False):
        count, rate = int(rng.integers(30, 50)), float(rng.choice([1, 5, 15, 30_000 / 1001, 30, 50]))
        slots = np.cumsum(rng.choice([1, 1, 1, 2, 5], count)) - 1 if is_variable else np.arange(count)
        path = tmp_path / f"{interval}.{container}"
        settings = {"codec": codec, "rate": rate, "options": options | {"g": str(interval)}}
        write(path, moving_texture(rng, count), slots=slots + rng.choice([0, 1, 100]), **settings)
        expected = decoded_from_the_start(path)
        count = len({frame.tobytes() for frame in expected})  # a remux may hide the last few
        assert count == len(expected) >= 25
        for start in rng.permutation(count):
            frames = np.arange(start, count, rng.integers(1, 12))[: rng.integers(1, 9)]
            assert np.array_equal(sought(path, frames), expected[frames]), (path.name, rate, slots, frames)


def assert_seeks(path):
    expected = decoded_from_the_start(path)
    for start in range(len(expected)):
        frames = np.arange(start, len(expected), 4)[:3]
        assert np.array_equal(sought(path, frames), expected[frames]), frames


def marked(path, kind, is_keyframe):
    codec, options = CODECS[kind]
    frames = moving_texture(np.random.default_rng(0), 30)
    encode(sound := path.with_name("sound.mp4"), frames, codec=codec, options=options)

    def mark(number, packet):
        packet.is_keyframe = is_keyframe(number, packet)
        return packet

    remux(sound, path, mark)
    return path


@pytest.mark.parametrize("container", ["mp4", "mkv"])
@pytest.mark.parametrize("kind", ["H.264 with B-frames", "HEVC", "MPEG-4", "MPEG-4 with B-frames", "AV1", "VP9"])
def test_a_container_that_calls_every_frame_a_keyframe(tmp_path, kind, container):
    assert_seeks(marked(tmp_path / f"a.{container}", kind, lambda *_: True))


@pytest.mark.parametrize("frames", [[12], range(30)], ids=["a window", "the deep check"])
def test_one_false_keyframe_is_named(tmp_path, frames):
    path = marked(tmp_path / "a.mp4", "MPEG-4", lambda number, packet: packet.is_keyframe or number == 11)
    with pytest.raises(DataFault, match=r"a\.mp4: it lists a keyframe that is not one\. Encode"):
        sought(path, np.array(frames))


def test_a_container_with_no_keyframe_is_named(tmp_path):
    with pytest.raises(DataFault, match=r"a\.mkv: it lists no keyframe"):
        sought(marked(tmp_path / "a.mkv", "H.264", lambda *_: False), np.array([12]))


@pytest.mark.parametrize("kind", ["H.264", "MPEG-4", "VP9"])
def test_a_clock_that_was_set_back_reorders_nothing(tmp_path, kind):
    codec, options = CODECS[kind]
    encode(sound := tmp_path / "sound.mkv", moving_texture(np.random.default_rng(0), 30), codec=codec, options=options)

    def restamp(number, packet):
        packet.dts, packet.pts = number, packet.pts + 170 * (number < 13)  # milliseconds
        return packet

    remux(sound, path := tmp_path / "a.mkv", restamp)
    assert_seeks(path)


@pytest.mark.parametrize("container", ["mp4", "avi"])
@pytest.mark.parametrize(("interval", "b_frames"), [(8, 0), (16, 0), (4, 0), (2, 1), (8, 1)])
def test_a_sweep_that_starts_as_the_frame_counter_wraps(tmp_path, container, interval, b_frames):
    """H.264 counts frames modulo 16 here."""
    options = {"g": str(interval), "x264-params": f"bframes={b_frames}:b-adapt=0:intra-refresh=1:scenecut=0"}
    encode(path := tmp_path / f"a.{container}", moving_texture(np.random.default_rng(0), 56), options=options)
    expected = decoded_from_the_start(path)
    for frame in range(16, 56):
        assert np.array_equal(sought(path, np.array([frame])), expected[[frame]]), frame
