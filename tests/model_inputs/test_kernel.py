"""The fused kernel against its definition in torch."""

from dataclasses import replace
from itertools import permutations, product

import av
import numpy as np
import pytest
import torch

from cotrain.render.canvas import Placement, fit, paint_clip
from cotrain.samples.canvas_spec import HUE, Augmentation, Box
from cotrain.video.frames import Clip, YuvMatrix
from tests.model_inputs.reference import render
from tests.pixels import to_rgb

BT601 = YuvMatrix(0.299, 0.114, full_range=False)
STRENGTHS = (0.3, 0.4, 0.5, 0.08)
JITTER_RANGES = {at: ((at != HUE) - most, (at != HUE) + most) for at, most in enumerate(STRENGTHS)}
ORDERS = [(), *permutations(JITTER_RANGES)]


def noise(rng, kind, height, width):
    order = np.array([1, 1, 0])
    if kind == "rgb":
        return Clip.from_rgb(rng.integers(0, 256, (2, height, width, 3), np.uint8)).take(order)
    return Clip(rng.integers(0, 256, (2, height * width * 3 // 2), np.uint8), height, width, order, BT601)


@pytest.mark.parametrize("kind", ["rgb", "yuv"])
def test_kernel_is_within_two_levels_of_torch(kind):
    rng = np.random.default_rng(0)
    for order in ORDERS * 4:
        height, width = (rng.integers(1, 50, 2) * 2 - (rng.integers(0, 2, 2) if kind == "rgb" else 0)).tolist()
        clip = noise(rng, kind, height, width)
        frames = clip.pixels[clip.order].reshape(3, height, width, 3) if kind == "rgb" else to_rgb(clip)
        top, left = int(rng.integers(height)) // 2, int(rng.integers(width)) // 2
        source = Box(top, left, int(rng.integers(height - top)) + 1, int(rng.integers(width - left)) + 1)
        repeat = int(rng.integers(1, 3))
        target = Box(2, 3, int(rng.integers(2, 70)), int(rng.integers(2, 70)) * repeat)
        augmentation = Augmentation(
            jitter=tuple((operation, rng.uniform(*JITTER_RANGES[operation])) for operation in order)
        )
        placement = Placement(source, target, repeat)
        canvas = np.full((3, target.height + 5, target.width + 5, 3), 77, np.uint8)

        paint_clip(clip, placement, augmentation, canvas)

        expected = render(torch.from_numpy(frames), placement, augmentation).numpy().astype(int)
        assert np.abs(canvas[:, target.rows, target.columns] - expected).max() <= 2, (placement, augmentation)
        canvas[:, target.rows, target.columns] = 77
        assert (canvas == 77).all()


@pytest.mark.parametrize(("height", "width"), [(180, 320), (480, 640), (96, 96), (720, 1280)])
@pytest.mark.parametrize("corner", [(0, 0), (0.4, 0.45), (0.99, 0.99)])
def test_real_camera_sizes_and_crops(height, width, corner):
    rng = np.random.default_rng(0)
    clip, augmentation = noise(rng, "yuv", height, width), replace(Augmentation.draw(rng, STRENGTHS), corner=corner)
    placement = fit(
        height, width, Box(0, 0, 176, 320), repeat=1, mode="center_crop", crop=0.95, augmentation=augmentation
    )
    canvas = np.empty((3, 176, 320, 3), np.uint8)
    paint_clip(clip, placement, augmentation, canvas)
    assert (
        np.abs(canvas - render(torch.from_numpy(to_rgb(clip)), placement, augmentation).numpy().astype(int)).max() <= 2
    )


def test_narrow_crops_of_wide_frames():
    rng = np.random.default_rng(0)
    clip = noise(rng, "yuv", 4, 202)
    frames, canvas = torch.from_numpy(to_rgb(clip)), np.empty((3, 4, 21, 3), np.uint8)
    for width in (1, 62, 63, 64, 65, 128, 201):
        for left in range(203 - width):
            placement = Placement(Box(0, left, 4, width), Box(0, 0, 4, 21))
            paint_clip(clip, placement, Augmentation(), canvas)
            assert np.abs(canvas - render(frames, placement, Augmentation()).numpy().astype(int)).max() <= 1, placement


@pytest.mark.parametrize("turns", [*JITTER_RANGES[HUE], -1 / 6, 1 / 6])
def test_hue_on_colours_with_equal_channels(turns):
    frames = np.array(list(product([0, 1, 100, 101, 254, 255], repeat=3)), np.uint8).reshape(1, 6, 36, 3)
    whole, augmentation, canvas = (
        Placement(*[Box(0, 0, 6, 36)] * 2),
        Augmentation(jitter=((HUE, turns),)),
        np.empty_like(frames),
    )
    paint_clip(Clip.from_rgb(frames), whole, augmentation, canvas)
    assert np.abs(canvas - render(torch.from_numpy(frames), whole, augmentation).numpy().astype(int)).max() <= 1


def test_yuv_gives_the_pixels_that_pyav_gives():
    rng = np.random.default_rng(0)
    # Flat chroma in each frame, as converters differ in how they spread it.
    planes = [[rng.integers(16, 236, 256), *(np.full(64, level) for level in rng.integers(16, 241, 2))] for _ in "abcd"]
    pixels = np.array([np.concatenate(frame) for frame in planes], np.uint8)
    frames = [av.VideoFrame.from_ndarray(frame.reshape(24, 16), format="yuv420p") for frame in pixels]
    expected = np.array([frame.to_ndarray(format="rgb24") for frame in frames], int)
    assert np.abs(to_rgb(Clip(pixels, 16, 16, np.arange(4), BT601)) - expected).max() <= 2


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("axes", [(), (0,), (1,)])
def test_turning_yuv_equals_turning_its_picture(turns, axes):
    clip = noise(np.random.default_rng(0), "yuv", 4, 6)
    expected = np.rot90(np.flip(to_rgb(clip), [axis + 1 for axis in axes]), -turns, (1, 2))
    np.testing.assert_array_equal(to_rgb(clip.oriented(quarter_turns=turns, flip_axes=axes)), expected)
