"""Every window of the datasets that LeRobot itself wrote, against the numbers painted into them."""

import numpy as np
import pytest

from tests.painted import RAW, grid_views, painted_dataset, read_paint


def check_every_window(data, episodes, length):
    for episode in range(episodes):
        for start in range(length):
            batch = {key: value[0].numpy() for key, value in data.sample(0, episode, start).items()}
            steps = start + np.arange(13)
            frames = np.minimum(steps[::3], length - 1)
            *views, unused = grid_views(batch["images"])
            for camera, view in enumerate(views):
                assert read_paint(view).tolist() == [[frame, episode, camera] for frame in frames]
            assert not unused.any()
            assert batch["frame_index"].tolist() == frames.tolist()
            assert batch["frame_mask"].tolist() == (steps[::3] < length).tolist()
            for key, rows, offset in (("state", steps[:-1:6], 0), ("action", steps[:-1], 0.5)):
                real = rows < length
                assert batch[key][:, 0].tolist() == ((rows + offset) * real).tolist()
                assert batch[key][:, 1].tolist() == (episode * real).tolist()
                assert batch[f"{key}_mask"].sum(axis=1).tolist() == (4 * real).tolist()


@pytest.mark.parametrize("name", ["tiny_v21", "tiny_v3_av1", "tiny_v3_h264_multifile", "tiny_v3_images"])
def test_every_window_of_lerobots_own_files(shared, small_data, name):
    check_every_window(small_data({"path": shared / "datasets" / name, "embodiment": RAW}), episodes=3, length=60)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_window_of_generated_files(tmp_path, small_data, version):
    root = painted_dataset(tmp_path, lengths=(20, 20), cameras=3, version=version)
    check_every_window(small_data({"path": root, "embodiment": RAW}), episodes=2, length=20)
