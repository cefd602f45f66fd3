"""Layouts and camera options."""

import numpy as np
import pytest

from cotrain import CotrainError, DreamTransform
from tests.model_inputs.generated import arrays
from tests.painted import grid_views

PLAIN = {"crop": 1, "augment": False}


def tiled(embodiment, video, **canvas):
    return DreamTransform(embodiment, video=PLAIN | canvas if canvas else None)({"video": video})["images"]


def slot(top, left, height, width):
    return {"top": top, "left": left, "height": height, "width": width}


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ("single", ["a"]),
        ("side_by_side", ["ab"]),
        ("grid", ["ac", "bd"]),
        ("grid", ["ac", "b_"]),
        ("auto", ["a_", "b_"]),
    ],
)
def test_layouts(layout, rows):
    names = sorted(set("".join(rows)) - {"_"})
    video = arrays(views=len(names))["video"]
    views = dict(zip(names, video.swapaxes(0, 1), strict=True)) | {"_": np.zeros_like(video[:, 0])}
    expected = np.concatenate([np.concatenate([views[name] for name in row], axis=2) for row in rows], axis=1)
    np.testing.assert_array_equal(tiled({"views": names, "layout": layout}, video), expected)


def test_a_fourth_view_goes_bottom_right():
    video = arrays(views=4)["video"]
    np.testing.assert_array_equal(grid_views(tiled("agibot", video))[3], video[:, 3])


def test_custom_layout():
    video = arrays(views=2)["video"]
    views = [{"name": "a", "slot": slot(0.5, 2 / 3, 0.5, 1 / 3)}, {"name": "b", "slot": slot(0, 0, 0.5, 1 / 3)}]
    expected = np.zeros((2, 8, 18, 3), np.uint8)
    expected[:, 4:, 12:], expected[:, :4, :6] = video[:, 0], video[:, 1]
    np.testing.assert_array_equal(tiled({"views": views, "layout": "custom"}, video), expected)


@pytest.mark.parametrize(
    ("embodiment", "message"),
    [
        ({"views": list("abcde")}, "5 views do not fit"),
        ({"views": ["a", "b"], "layout": "single"}, "2 views do not fit"),
        ({"views": ["a", "a"]}, "listed 2 times"),
        ({"views": ["a"], "layout": "custom"}, "each with a `slot`"),
        ({"views": [{"name": "a", "slot": slot(0, 0, 1, 1)}]}, "needs `layout: custom`"),
        ({"views": [{"name": "a", "slot": slot(0.5, 0, 1, 1)}], "layout": "custom"}, "leaves the canvas"),
        ({"views": [{"name": name, "slot": slot(0, 0, 1, 1)} for name in "ab"], "layout": "custom"}, "overlap"),
        ({"prompt": "no field"}, "must hold {instruction}"),
    ],
)
def test_bad_recipes(embodiment, message):
    with pytest.raises(CotrainError, match=message):
        DreamTransform(embodiment)


def test_resize_modes():
    video = arrays(views=1)["video"]  # 4 by 6

    def resized(mode, height, width, given=video):
        return tiled({"views": [{"name": "a", "resize": mode}]}, given, height=height, width=width)

    np.testing.assert_array_equal(resized("pad", 8, 6), np.pad(video[:, 0], [(0, 0), (2, 2), (0, 0), (0, 0)]))
    np.testing.assert_array_equal(resized("pad", 4, 8), np.pad(video[:, 0], [(0, 0), (0, 0), (1, 1), (0, 0)]))
    np.testing.assert_array_equal(resized("center_crop", 4, 4), video[:, 0, :, 1:5])
    np.testing.assert_array_equal(resized("center_crop", 2, 6), video[:, 0, 1:3])
    stripes = np.broadcast_to(video[:, :, :1], video.shape)
    np.testing.assert_array_equal(resized("stretch", 9, 6, stripes), stripes[:, 0, :1].repeat(9, axis=1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"flip": "horizontal"}, [[3, 2, 1], [6, 5, 4]]),
        ({"flip": "vertical"}, [[4, 5, 6], [1, 2, 3]]),
        ({"rotate": 90}, [[4, 1], [5, 2], [6, 3]]),
        ({"rotate": 180}, [[6, 5, 4], [3, 2, 1]]),
        ({"rotate": 270}, [[3, 6], [2, 5], [1, 4]]),
        ({"flip": "horizontal", "rotate": 90}, [[6, 3], [5, 2], [4, 1]]),
    ],
)
def test_flips_and_rotations(options, expected):
    video = np.arange(1, 7, dtype=np.uint8).repeat(3).reshape(1, 1, 2, 3, 3)
    assert tiled({"views": [{"name": "a", **options}]}, video)[0, ..., 0].tolist() == expected


def test_one_draw_serves_all_frames_and_views_and_black_stays_black():
    picture = np.random.default_rng(0).integers(100, 256, (20, 40, 3), np.uint8)
    embodiment = {"views": [{"name": name, "resize": "pad"} for name in "abc"]}
    transform = DreamTransform(embodiment, video={"height": 80, "width": 80, "crop": 0.8})
    seen = set()
    for _ in range(10):
        *views, unused = grid_views(transform({"video": np.broadcast_to(picture, (2, 3, 20, 40, 3))})["images"])
        assert (np.array(views) == views[0][0]).all()
        assert views[0][:, 10:30].any(axis=-1).all()
        assert not (unused.any() or views[0][:, :10].any() or views[0][:, 30:].any())
        seen.add(views[0].tobytes())
    assert len(seen) == 10


@pytest.mark.parametrize(("training", "augment"), [(True, False), (False, True)])
def test_without_augmentation_the_crop_is_centred(training, augment):
    video = np.random.default_rng(0).integers(0, 256, (1, 1, 180, 320, 3), np.uint8)
    canvas = {"height": 171, "width": 304, "augment": augment}
    images = DreamTransform("libero_sim", training=training, video=canvas)({"video": video})["images"]
    np.testing.assert_array_equal(images, video[:, 0, 4:175, 8:312])


def test_exterior_dropout():
    canvas = PLAIN | {"height": 8, "width": 12, "exterior_dropout": 0.5}
    transform, masks = DreamTransform("oxe_droid", video=canvas), []
    for _ in range(200):
        sample = transform(arrays())
        images = sample["images"]
        assert [images[:, 4:, :6].any(), images[:, 4:, 6:].any(), images[:, :4].any()] == sample["view_mask"].tolist()
        masks.append(sample["view_mask"])
    assert np.mean(masks, axis=0) == pytest.approx([0.75, 0.75, 1], abs=0.08)
    assert np.sum(masks, axis=1).min() == 2
    always = canvas | {"exterior_dropout": 1}
    assert DreamTransform("oxe_droid", video=always, training=False)(arrays())["view_mask"].all()
    assert DreamTransform("libero_sim", video=always)(arrays(views=1))["view_mask"].all()  # the only view stays
