"""Small datasets in which every frame and row says what it is, so that being one off fails.

A picture is three bands: frame number, episode number and camera number, each as eight blocks, white for 1, most
significant first. `state` is (frame, episode, sin, cos); `action` is (frame + 0.5, episode, cos, sin).
"""

import numpy as np

from cotrain.testing import Encoding, Episode, write_dataset

CAMERAS = ("front", "side", "wrist")
FAST = Encoding(keyframe_interval=12, options={"preset": "veryfast"})


def paint(frame, episode, camera, height=24, width=32):
    bits = np.unpackbits(np.array([[frame % 256], [episode % 256], [camera]], np.uint8), axis=1) * np.uint8(255)
    rows, columns = np.arange(height) * 3 // height, np.arange(width) * 8 // width
    return bits[rows][:, columns, None].repeat(3, axis=2)


def read_paint(pictures):
    """[..., H, W, 3] to [..., 3]: frame, episode and camera."""
    pictures = np.asarray(pictures)
    height, width = pictures.shape[-3:-1]
    rows, columns = (np.arange(3) * 2 + 1) * height // 6, (np.arange(8) * 2 + 1) * width // 16
    bits = pictures[..., rows, :, :][..., columns, :].mean(axis=-1) > 127
    return np.packbits(bits, axis=-1)[..., 0].astype(int)


def grid_views(images):
    """The four slots of a `grid` canvas [..., H, W, 3], in view order."""
    height, width = (side // 2 for side in images.shape[-3:-1])
    return [images[..., top : top + height, left : left + width, :] for left in (0, width) for top in (0, height)]


def painted_episode(number, length, cameras=1, task="pick up the cube"):
    rows = np.arange(length, dtype=np.float32)
    episode = np.full(length, number, np.float32)
    videos = {
        f"observation.images.{name}": np.array([paint(row, number, camera) for row in range(length)])
        for camera, name in enumerate(CAMERAS[:cameras])
    }
    columns = {
        "observation.state": np.stack([rows, episode, np.sin(rows / 5), np.cos(rows / 5)], axis=1),
        "action": np.stack([rows + 0.5, episode, np.cos(rows / 5), np.sin(rows / 5)], axis=1),
    }
    return Episode(videos, columns, [task] * length)


def painted_dataset(root, lengths=(40, 40, 40), cameras=1, encoding=FAST, **options):
    """`options` go to `write_dataset`."""
    episodes = [painted_episode(number, length, cameras) for number, length in enumerate(lengths)]
    return write_dataset(root, episodes, encoding=encoding, **options)


# Leaves the numbers as they were written.
RAW = {
    "name": "painted",
    "state": [{"name": "state", "column": "observation.state"}],
    "action": [{"name": "action", "column": "action"}],
    "normalize": "none",
}

# Windows of 5 frames and 12 actions, on a canvas where the paint can be read. A worker takes a second to start.
SMALL = {
    "window": {"blocks": 2, "block_steps": 6, "frame_stride": 3},
    "video": {"height": 48, "width": 64, "crop": 1, "augment": False},
    "num_workers": 0,
}
