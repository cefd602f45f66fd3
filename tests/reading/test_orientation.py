"""Rotation metadata: frames stay as stored, and say what makes them upright."""

from dataclasses import asdict

import av
import numpy as np
import pytest

from cotrain.storage.local import local_file
from cotrain.video.decode import Video
from cotrain.video.frames import EpisodeRows
from tests.painted import read_paint
from tests.pixels import to_rgb
from tests.reading.editing import encode_turned, pictures


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_frames_say_what_makes_them_upright(tmp_path, quarter_turns, mirrored):
    encode_turned(path := tmp_path / "phone.mp4", pictures(1, 20), quarter_turns=quarter_turns, mirrored=mirrored)
    with av.open(str(path)) as container:
        stored = next(container.decode(video=0))
    if not mirrored:
        assert stored.rotation % 360 == -90 * quarter_turns % 360  # FFmpeg counts anticlockwise
    for rows in ([0, 3], [13, 19]):
        frames = Video(local_file(path)).read(np.array(rows), EpisodeRows(20, 15, 0)).take(np.arange(2))
        assert (frames.clip.height, frames.clip.width) == (stored.height, stored.width)
        assert bool(frames.upright) == bool(quarter_turns or mirrored)
        upright = to_rgb(frames.clip.oriented(**asdict(frames.upright)))
        assert read_paint(upright).tolist() == [[row, 1, 0] for row in rows]
