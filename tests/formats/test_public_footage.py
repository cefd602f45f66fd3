"""Readers whose pictures are arrays or image files, written with public names alone."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

from cotrain import CotrainStream
from cotrain.formats import (
    ArrayFootage,
    DataFault,
    EncodedFootage,
    Format,
    Listing,
    NamedPart,
    Schema,
    Table,
    check_format,
    register_format,
)
from tests.painted import paint, read_paint


def load_array(file, rows):
    pixels = file.read_with(np.load, ValueError, EOFError)
    if len(pixels) <= rows[-1]:
        raise DataFault("it is short.", file=file)
    return pixels[rows]


def load_images(episode, file, rows):
    return [file.storage.file(f"{episode}/{row}.png").read_bytes() for row in rows]


@register_format("stills")
class Stills(Format):
    marker = "stills.json"

    def episodes(self):
        return Listing([0, 1])

    def schema(self, episodes):
        parts = {"arm": NamedPart.of("motion", 0, 2), "gripper": NamedPart.of("motion", 2, 3)}
        return Schema.of(fps=10, cameras=["array", "images"], columns={"motion": 3}, state=parts, action=parts)

    def table(self, episode, columns, texts):
        return Table(16, {"motion": np.arange(48.0).reshape(16, 3)})

    def footage(self, episode, camera):
        if camera == "array":
            return ArrayFootage(self.storage.file(f"{episode}.npy"), load_array)
        return EncodedFootage(self.storage.file(f"{episode}/0.png"), partial(load_images, episode))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stills")
    (root / "stills.json").write_text(json.dumps({"take": 1}))
    for episode in range(2):
        np.save(root / f"{episode}.npy", [paint(row, episode, 0) for row in range(16)])
        (root / str(episode)).mkdir()
        for row in range(16):
            Image.fromarray(paint(row, episode, 1)).save(root / f"{episode}/{row}.png")
    return root


def test_it_keeps_the_rules(root):
    assert check_format(root) is None


def test_its_pictures_and_parts_reach_the_batch(root, small_recipe):
    stream = CotrainStream(small_recipe(root))
    batch, processor = stream.sample(0, 1, 2), stream.processor()
    for camera, view in enumerate(processor.split_views(batch["images"][0]).values()):
        assert read_paint(view).tolist() == [[row, 1, camera] for row in (2, 5, 8, 11, 14)]
    assert list(processor.decode(batch["action"])) == ["arm", "gripper"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_library_reads_the_storage_as_a_file_system(root, s3, small_recipe, monkeypatch, is_remote):
    systems = []
    monkeypatch.setattr(Stills, "episodes", lambda self: systems.append(self.storage.as_file_system()) or Listing([0]))
    CotrainStream(small_recipe(s3.upload(root) if is_remote else root)).close()
    files = systems[0]
    assert files.ls("", detail=False) == ["0", "0.npy", "1", "1.npy", "stills.json"]
    assert files.cat_file("stills.json", -2) == b"1}"
    assert np.load(files.open("1.npy")).shape == (16, 24, 32, 3)
    assert "0/16.png" not in files.get_mapper("")
    with pytest.raises(PermissionError):
        files.open("new", "wb")
