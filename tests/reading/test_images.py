"""Cameras stored as one picture a row."""

import io
import time

import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image, ImageOps

from cotrain import CotrainError
from cotrain.storage.base import Changed
from cotrain.video.images import read_pictures
from tests.painted import paint
from tests.pixels import to_rgb
from tests.reading.editing import FRONT, edit_info, edit_tables
from tests.reading.expecting import assert_episodes


def store_pictures(root, cell_of):
    """`cell_of` takes a picture's bytes and its episode and frame."""

    def column(table):
        cells = []
        for episode, frame in zip(table["episode_index"].to_pylist(), table["frame_index"].to_pylist(), strict=True):
            Image.fromarray(paint(frame, episode, 0)).save(content := io.BytesIO(), "PNG")
            cells.append(cell_of(content.getvalue(), episode, frame))
        return pa.array(cells)

    edit_tables(root, {FRONT: column})
    edit_info(root, {FRONT: {"dtype": "image", "shape": [3, 24, 32]}}, video_path=None)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("form", ["struct", "binary", "path", "struct with a path", "struct with a name"])
def test_pictures_in_every_form(request, load, version, form):
    root = request.getfixturevalue(version)

    def cell_of(content, episode, frame):
        file = root / f"images/{FRONT}/episode_{episode:06d}/frame_{frame:06d}.png"
        if "path" in form or "name" in form:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return {
            "struct": {"bytes": content, "path": file.name},
            "binary": content,
            "path": str(file.relative_to(root)),
            "struct with a path": {"bytes": None, "path": str(file.relative_to(root))},
            "struct with a name": {"bytes": None, "path": file.name},
        }[form]

    store_pictures(root, cell_of)
    assert_episodes(load(root), [0, 2])


def test_pictures_are_not_decoded_for_the_statistics(v3, infer, monkeypatch):
    store_pictures(v3, lambda content, *_: content)
    decoded, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *given, **options: decoded.append(given) or real(*given, **options))
    infer(v3)
    assert len(decoded) == 1  # to learn the camera's size


@pytest.mark.parametrize("name", ["../outside.png", "{folder}/outside.png", "file://{folder}/outside.png"])
def test_a_picture_outside_the_dataset_is_refused(v2, load, name):
    Image.fromarray(paint(0, 0, 0)).save(v2.parent / "outside.png")
    store_pictures(v2, lambda *_: name.format(folder=v2.parent))
    with pytest.raises(CotrainError, match=r"outside\.png' is not inside the dataset's folder"):
        load(v2)


def with_exif(content, exif, kind="PNG", turn=0):
    Image.open(io.BytesIO(content)).rotate(turn, expand=True).save(tagged := io.BytesIO(), kind, exif=exif)
    return tagged.getvalue()


def exif_of(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return exif


def test_pictures_from_a_phone_are_upright(v2, load):
    store_pictures(v2, lambda content, *_: with_exif(content, exif_of(6), turn=90))
    assert_episodes(load(v2))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_every_orientation_is_as_pillow_shows_it(kind):
    Image.fromarray(paint(5, 1, 2)).save(plain := io.BytesIO(), "PNG")
    for orientation in range(10):
        content = with_exif(plain.getvalue(), exif_of(orientation), kind)
        frames = read_pictures(None, [("here", content)], 1)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert np.array_equal(to_rgb(frames.clip.oriented(**vars(frames.upright)))[0], expected), orientation
    for damaged in (b"Exif\0\0?", b"Exif\0\0II*\0\1"):
        assert not read_pictures(None, [("here", with_exif(plain.getvalue(), damaged, kind))], 1).upright


def test_a_picture_file_that_is_rewritten_during_a_run(v2, load):
    def cell_of(content, episode, frame):
        (v2 / f"{episode}-{frame}.png").write_bytes(content)
        return f"{episode}-{frame}.png"

    store_pictures(v2, cell_of)
    data = load(v2)
    time.sleep(0.02)  # a file's times are coarser than the clock
    (v2 / "2-3.png").replace(v2 / "1-3.png")
    with pytest.raises(Changed, match=r"1-3\.png: it has changed"):
        data.sample(0, 1, 0)


def test_a_cut_picture_spoils_only_the_windows_that_show_it(v2, load):
    store_pictures(v2, lambda content, _, frame: content[:60] if frame == 4 else content)
    data = load(v2)
    assert data.sample(0, 0, 0)["frame_mask"].all()
    with pytest.raises(CotrainError, match="row 4: the picture cannot be decoded"):
        data.sample(0, 0, 1)
