"""What a sample of a painted dataset must hold."""

import numpy as np
from tokenizers import Tokenizer

from tests.painted import grid_views, read_paint


def painted_in(batch):
    """[views, T, 3]: the frame, episode and camera that each view shows."""
    images, count = batch["images"][0].numpy(), int(batch["view_mask"].sum())
    return read_paint(np.stack([images] if count == 1 else grid_views(images)[:count]))


def assert_window(data, episode, start, *, length=20, frame_of=lambda row: row, numbers=True):
    batch = data.sample(0, episode, start)
    steps = start + np.arange(13)
    rows = np.minimum(steps, length - 1)
    for camera, view in enumerate(painted_in(batch)):
        assert view.tolist() == [[frame_of(row), episode, camera] for row in rows[::3]]
    assert batch["frame_mask"][0].tolist() == (steps[::3] < length).tolist()
    if numbers:
        real = steps[:-1] < length
        assert batch["state"][0, real[::6], :2].tolist() == [[row, episode] for row in rows[:-1:6][real[::6]]]
        assert batch["action"][0, real, :2].tolist() == [[row + 0.5, episode] for row in rows[:-1][real]]


def assert_episodes(data, episodes=(0, 1), *, length=20, **options):
    """The first window, one in the middle, the last whole one, and one that runs over the end."""
    for episode in episodes:
        for start in (0, (length - 13) // 2, length - 13, length - 2):
            assert_window(data, episode, start, length=length, **options)


def assert_same_batch(one, other):
    assert one.keys() == other.keys()
    for key in one:
        assert np.array_equal(one[key], other[key]), key


def prompt_of(data, episode=0, start=0):
    """The sample's tokens, as text."""
    batch = data.sample(0, episode, start)
    tokens = batch["text"][0][batch["text_attention_mask"][0].bool()].tolist()
    return Tokenizer.from_file(f"{data.recipe.tokenizer}/tokenizer.json").decode(tokens)


def warnings_with(caplog, words):
    return [record.getMessage() for record in caplog.records if words in record.getMessage()]
