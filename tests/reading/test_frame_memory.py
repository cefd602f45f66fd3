"""Memory for decoded frames is used again, at whatever size is next."""

import sys

import numpy as np
import pytest

from cotrain.storage.local import Folder
from cotrain.video.frames import allocate_frames


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere NumPy allocates")
def test_frames_take_over_only_the_memory_that_was_let_go_and_no_more_than_they_need(tmp_path):
    rng, file = np.random.default_rng(0), Folder(tmp_path).file("video.mp4")
    kept, reused = {}, 0
    for mark in range(1, 200):
        frames = allocate_frames(file, count := int(rng.integers(1, 40)), 86_400)
        assert frames.base.base.nbytes == count * 86_400
        reused += bool(frames[0, 0])
        frames[:], kept[mark] = mark, frames[-1]
        if len(kept) > 4:
            del kept[rng.choice(list(kept))]
        assert all((last == own).all() for own, last in kept.items())
    assert reused > 150
