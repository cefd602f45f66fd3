"""Small HDF5 files, in which each picture says what it is and shows a swap of colours or a flip."""

import io

import h5py
import numpy as np
from PIL import Image

from tests.painted import paint, read_paint

RED, BLUE = (220, 30, 30), (30, 30, 220)


def write_hdf5(path, arrays, attributes=None, **options):
    """`arrays` maps a path to its values, or to the arguments of `create_dataset`; `attributes` a group to its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", **options) as file:
        for name, values in arrays.items():
            file.create_dataset(name, **(values if isinstance(values, dict) else {"data": values}))
        for group, values in (attributes or {}).items():
            file.require_group(group).attrs.update(values)
    return path


def write_episode(path, frames, state, action, text=None):
    """One episode, as ACT stores it. `frames` maps a camera to uint8 [T, H, W, 3]. The recipe must give `fps`."""
    pictures = {
        f"observations/images/{name}": {"data": values, "chunks": (1, *values.shape[1:])}
        for name, values in frames.items()
    }
    arrays = {**pictures, "observations/qpos": state, "action": action}
    return write_hdf5(path, arrays, {"/": {"language_instruction": text}} if text else None)


def film(episode, length, camera=0):
    """uint8 [length, 32, 32, 3]: the paint, above a band that is red on the left and blue on the right."""
    band = np.array([RED] * 16 + [BLUE] * 16, np.uint8)[None].repeat(8, axis=0)
    return np.array([np.vstack([paint(row, episode, camera), band]) for row in range(length)])


def read_film(pictures):
    """[..., H, W, 3] to frame, episode and camera, having checked the colours and the orientation."""
    pictures = np.asarray(pictures)
    height, width = pictures.shape[-3:-1]
    band = pictures[..., height * 15 // 16, [width // 4, width * 3 // 4], :].astype(int)
    assert np.abs(band - [RED, BLUE]).max() < 30
    return read_paint(pictures[..., : height * 3 // 4, :, :])


def numbers(episode, length, width):
    return 1000.0 * episode + np.arange(length)[:, None] + np.arange(width) / 100


def encoded(frames, kind="JPEG", **options):
    contents = []
    for frame in frames:
        Image.fromarray(frame).save(content := io.BytesIO(), kind, quality=92, **options)
        contents.append(content.getvalue())
    return contents


def padded(contents):
    """uint8 [T, L], as Mobile ALOHA stores JPEGs."""
    longest = max(map(len, contents)) + 50
    return np.array([np.frombuffer(content.ljust(longest, b"\0"), np.uint8) for content in contents])


def ragged(contents):
    """Entries of varying length, as RoboMIND stores them."""
    values = np.empty(len(contents), h5py.vlen_dtype(np.uint8))
    for row, content in enumerate(contents):
        values[row] = np.frombuffer(content, np.uint8)
    return values
