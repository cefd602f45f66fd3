"""Believe the video file, get its colours right, and never let it lead to another."""

import av
import numpy as np
import pytest

from cotrain import CotrainError
from tests.reading.editing import FRONT, edit_info, encode, pictures, video_path
from tests.reading.expecting import assert_episodes

VIDEOS = {
    "H.264 with B-frames": {"options": {"x264-params": "bframes=3:b-adapt=0"}},
    "AV1": {"codec": "libsvtav1", "options": {"g": "2"}},
    "HEVC": {"codec": "libx265"},
    "MPEG-4": {"codec": "mpeg4", "options": {"bf": "2", "b": "400k"}},
    "a first timestamp above zero": {"first": 7},
    "an audio track": {"audio": True},
    "fragments": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "no edit list": {"muxer": {"use_editlist": "0"}},
}
COLOURS = np.array([[200, 30, 40], [30, 190, 60], [40, 50, 210], [20, 20, 20], [235, 235, 235]])
MATRICES = {"BT.601": (6, 0.299, 0.114), "BT.709": (1, 0.2126, 0.0722), "BT.2020": (9, 0.2627, 0.0593)}


@pytest.mark.parametrize("kind", VIDEOS)
def test_the_file_is_believed_over_what_is_declared(v2, load, kind):
    encode(video_path(v2, 1), pictures(1, 20, height=64, width=64), **VIDEOS[kind])
    edit_info(v2, {FRONT: {"dtype": "video", "shape": [480, 640, 3], "info": {"video.codec": "vp9"}}})
    assert_episodes(load(v2))


@pytest.mark.parametrize("ending", ["mkv", "avi", "mov"])
@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_other_containers(v2, load, ending, codec):
    for episode in range(3):
        path = video_path(v2, episode).with_suffix(f".{ending}")
        encode(path, pictures(episode, 20), codec=codec, options={"bf": "0" if ending == "avi" else "2", "b": "400k"})
    edit_info(v2, video_path="videos/chunk-000/{video_key}/episode_{episode_index:06d}." + ending)
    assert_episodes(load(v2))


def test_frames_that_an_edit_list_hides_are_not_counted(v2, load):
    encode(video_path(v2, 1), pictures(9, 3) + pictures(1, 20), first=-3)  # as a cut without encoding again leaves it
    assert_episodes(load(v2))


def test_odd_sizes(v2, load):
    encode(video_path(v2, 1), pictures(1, 20, height=27, width=41), pixels="yuv444p")
    assert_episodes(load(v2))


def flat_frame(colour, pixels, matrix, is_full, size):
    """From the standards' own formulas, so that no converter is checked against itself."""
    tag, red, blue = MATRICES[matrix]
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (1 - blue), (colour[0] - luma) / (1 - red)]) / 2
    levels = [luma, *(128 + chroma)] if is_full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    scale, kind = (4, np.uint16) if "10" in pixels else (1, np.uint8)
    frame = av.VideoFrame(*size, pixels)
    frame.colorspace, frame.color_range = tag, 1 + is_full
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, kind)[:] = round(level * scale)
    return frame


@pytest.mark.parametrize("is_full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize(
    ("codec", "pixels", "size"),
    [
        ("libx264", "yuv420p", (32, 24)),
        ("libx264", "yuv444p", (33, 25)),
        ("libx264", "yuv420p10le", (32, 24)),
        ("libvpx-vp9", "yuv420p", (33, 25)),
    ],
)
def test_colours(v2, load, codec, pixels, size, matrix, is_full):
    frames = [flat_frame(COLOURS[row // 3 % 5], pixels, matrix, is_full, size) for row in range(20)]
    tags = {"colorspace": MATRICES[matrix][0], "color_range": 1 + is_full}
    lossless = {"crf": "0", "qp": "0"} if codec == "libx264" else {"lossless": "1"}
    encode(video_path(v2, 0), frames, codec=codec, pixels=pixels, options=lossless, tags=tags)
    images = load(v2).sample(0, 0, 0)["images"][0].numpy()
    # Rounding to YUV and back costs up to 3 levels; the wrong matrix or range costs 8 or more.
    assert np.abs(images - COLOURS[:, None, None]).max() <= 3


@pytest.mark.parametrize(("codec", "pixels"), [("libx264rgb", "rgb24"), ("png", "rgb24"), ("png", "gray")])
def test_videos_that_are_not_yuv_keep_their_levels(v2, load, codec, pixels):
    colour = [20, 20, 20] if pixels == "gray" else [200, 30, 40]
    frames = [np.full((24, 32, 3), colour, np.uint8)] * 20
    encode(video_path(v2, 0), frames, codec=codec, pixels=pixels, options={"crf": "0"})
    assert (load(v2).sample(0, 0, 0)["images"].numpy() == colour).all()


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile episode_000000.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\nepisode_000000.mp4\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "playlist"],
)
def test_a_script_in_place_of_a_video_is_not_followed(v2, load, script):
    video_path(v2, 1).write_text(script)
    if script.startswith("ffconcat"):
        with av.open(str(video_path(v2, 1))) as unguarded:
            assert len(list(unguarded.decode(video=0))) == 20
    with pytest.raises(CotrainError, match=r"episode_000001\.mp4: the file is cut or corrupt"):
        load(v2).sample(0, 1, 0)
