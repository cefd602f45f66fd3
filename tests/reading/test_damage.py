"""What counts as a corrupt video, and that `check --deep` and training agree on it."""

import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.formats import DataFault
from cotrain.storage.local import local_file
from cotrain.tools.check.run import check
from cotrain.video.decode import Video
from cotrain.video.frames import EpisodeRows, Track
from tests.painted import painted_dataset
from tests.reading.editing import edit_info, encode, pictures, remux, video_path
from tests.reading.expecting import assert_window
from tests.reading.test_seeking import CODECS, decoded_from_the_start, moving_texture

# A vendor's message (SEI) that claims 200 bytes and holds 20, after each codec's unit header.
DAMAGED_MESSAGES = {
    "libx264": b"\x06\x05\xc8" + b"v" * 20 + b"\x80",
    "libx265": b"\x4e\x01\x05\xc8" + b"v" * 20 + b"\x80",
}
SHORT_OF_MEMORY = """
import os, resource, sys
from pathlib import Path
import numpy as np, psutil
from cotrain.formats import DataFault
from cotrain.video.frames import EpisodeRows
from cotrain.video.decode import Video
from cotrain.storage.local import local_file

for spare_kib in [*range(0, 12_000, 500), 500_000]:
    if os.fork():
        os.wait()
        continue
    limit = psutil.Process().memory_info().vms + 1024 * spare_kib
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        Video(local_file(Path(sys.argv[1]))).read(np.array([0, 7]), EpisodeRows(8, 15, 0))
        os.write(1, b"read ")
    except MemoryError:
        os.write(1, b"short ")
    except DataFault:
        os.write(1, b"blamed ")
    finally:
        os._exit(0)
"""


def bad_by_check(data):
    (episodes,) = check(data.recipe, deep=True, workers=1).bad_episodes().values()
    return episodes


@pytest.mark.parametrize("kind", ["intra-refresh", "B-frames in AVI", "a remux to AVI"])
def test_sound_videos_train_and_pass_the_check(v2, load, kind):
    for episode in range(3):
        path = video_path(v2, episode)
        if kind == "intra-refresh":
            encode(path, pictures(episode, 20), options={"g": "5", "bf": "0", "intra-refresh": "1"})
        elif kind == "B-frames in AVI":
            encode(path.with_suffix(".avi"), pictures(episode, 20), options={"x264-params": "bframes=3:b-adapt=0"})
        else:
            remux(path, path.with_suffix(".avi"))
    if "AVI" in kind:
        edit_info(v2, video_path="videos/chunk-000/{video_key}/episode_{episode_index:06d}.avi")
    data = load(v2)
    for start in range(20):
        assert_window(data, 1, start)
    assert bad_by_check(data) == []


@pytest.mark.parametrize(("ending", "name"), [("ts", "MPEG-TS"), ("flv", "FLV"), ("h264", "raw H.264")])
def test_a_container_that_is_not_read_is_named(tmp_path, ending, name):
    encode(path := tmp_path / f"a.{ending}", pictures(1, 20))
    track = Track(Video(local_file(path.rename(tmp_path / "a.mp4"))), EpisodeRows(20, 15, 0))
    with pytest.raises(DataFault, match=f"a.mp4: it is stored as {name}.* only MP4"):
        track.read(np.arange(3))


@pytest.mark.parametrize("codec", DAMAGED_MESSAGES)
def test_a_damaged_vendor_message_harms_no_frame(tmp_path, codec):
    encode(sound := tmp_path / "sound.mp4", moving_texture(np.random.default_rng(0), 20), codec=codec)
    unit = len(DAMAGED_MESSAGES[codec]).to_bytes(4) + DAMAGED_MESSAGES[codec]
    remux(sound, path := tmp_path / "a.mp4", lambda number, packet: packet if number % 4 else unit + bytes(packet))
    track, expected = Track(Video(local_file(path)), EpisodeRows(20, 15, 0)), decoded_from_the_start(sound)
    for start in range(20):
        clip = track.read(rows := np.arange(start, 20, 3)).clip
        assert np.array_equal(clip.pixels[clip.order], expected[rows])


def test_the_deep_check_finds_the_episodes_that_training_loses(tmp_path, load):
    rng, kinds = np.random.default_rng(0), [kind for kind in CODECS if kind.startswith(("H.264", "MPEG", "AV1"))] * 3
    root = painted_dataset(tmp_path / "arm", [20] * (1 + len(kinds)))
    for episode, kind in enumerate(kinds, start=1):
        codec, options = CODECS[kind]
        encode(sound := tmp_path / "sound.mp4", moving_texture(rng, 20), codec=codec, options=options)
        damaged, at = rng.integers(20), rng.choice([4, 12, 10**6])

        def damage(number, packet, damaged=damaged, at=at):
            content = bytearray(packet)
            content[at : at + 8] = rng.bytes(len(content[at : at + 8]))
            return bytes(content) if number == damaged else packet

        remux(sound, video_path(root, episode), damage)
    data = load(root)

    def is_lost(episode, start):
        try:
            data.sample(0, episode, start)
        except CotrainError as error:
            assert f"episode_{episode:06d}.mp4" in str(error)
            return True
        return False

    lost = [episode for episode in range(1 + len(kinds)) if any(is_lost(episode, start) for start in range(8))]
    assert bad_by_check(data) == lost
    assert 3 < len(lost) < len(kinds) - 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_a_lack_of_memory_is_never_the_files_fault(tmp_path, codec):
    encode(path := tmp_path / "a.mp4", pictures(1, 8, height=480, width=640), codec=codec)
    done = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY, path], capture_output=True, text=True, check=True)
    assert set(done.stdout.split()) == {"short", "read"}


def test_a_decoder_that_fails_once_does_not_blame_the_file(v2, monkeypatch):
    failures, real_open = [av.error.InvalidDataError(1094995529, "Invalid data")], av.open

    def failing_once(*given, **options):
        if failures:
            raise failures.pop()
        return real_open(*given, **options)

    monkeypatch.setattr(av, "open", failing_once)
    assert Track(Video(local_file(video_path(v2, 0))), EpisodeRows(20, 15, 0)).read(np.arange(3)).real.all()
    assert not failures


def test_a_frame_past_the_limit_is_called_that(tmp_path):
    """FFmpeg refuses the size before cotrain sees it."""
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("mjpeg", 15)
        stream.height, stream.width, stream.pix_fmt = 8208, 8208, "yuvj420p"
        frame = av.VideoFrame(8208, 8208, "yuvj420p")
        frame.pts, frame.time_base = 0, Fraction(1, 15)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with pytest.raises(DataFault, match="8208×8208 are past the limit"):
        Video(local_file(path)).read(np.array([0]), EpisodeRows(1, 15, 0))


def test_frames_that_are_held_are_never_decoded_over(v2):
    track = Track(Video(local_file(video_path(v2, 0))), EpisodeRows(20, 15, 0))
    held = track.read(np.arange(3)).clip.pixels[1:]
    before = held.copy()
    for start in range(3, 17):
        track.read(start + np.arange(3))
    assert np.array_equal(held, before)
