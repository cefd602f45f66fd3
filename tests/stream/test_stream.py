"""CotrainStream, and a format of a user's own."""

import json
from collections import Counter
from itertools import islice

import numpy as np

from cotrain import CotrainDataModule, CotrainStream
from tests.painted import paint, read_paint
from tests.stream.recording import TrainingRecorder, digests, stream_of, trainer_with


def samples_of(stream, batches):
    return [sample for batch in islice(stream, batches) for sample in digests(batch)]


def test_the_stream_and_the_data_module_give_the_same_batches_and_load_each_others_state(mixed):
    data = mixed()
    stream = CotrainStream(data.recipe)
    assert samples_of(stream, 9) == stream_of(data, 9)
    assert stream.state_dict() == data.state_dict()

    later_stream, later_data = CotrainStream(data.recipe), mixed()
    later_stream.load_state_dict(json.loads(json.dumps(data.state_dict())))
    later_data.load_state_dict(stream.state_dict())
    assert samples_of(later_stream, 4) == stream_of(later_data, 4) == samples_of(stream, 4)


def test_ranks_share_out_one_stream(mixed):
    recipe = mixed().recipe
    ranks = [CotrainStream(recipe, rank=rank, world_size=2, batch_size=3) for rank in range(2)]
    joined = [sample for _ in range(5) for rank in ranks for sample in samples_of(rank, 1)]
    assert joined == samples_of(CotrainStream(recipe, batch_size=6), 5)


def test_an_epoch_of_one_pass_sees_every_window(roots, small_data):
    data = small_data(roots[0], passes_per_epoch=1, batch_size=4)
    for epoch in range(2):
        seen = Counter(
            window
            for batch in data.train_dataloader()
            for window in zip(batch["episode_index"].tolist(), batch["frame_index"][:, 0].tolist(), strict=True)
        )
        lengths = (40, 30, 50, 20)
        assert seen.keys() == {(number, start) for number, rows in enumerate(lengths) for start in range(rows - 12)}
        assert data.stream.passes == {"arm": epoch + 1}


def test_a_format_of_a_users_own_trains(tmp_path, small_recipe):
    from tests import takes_format

    for number in (3, 8):
        takes_format.write_take(tmp_path, number, [paint(row, number, 0) for row in range(20)])
    data = CotrainDataModule(small_recipe(tmp_path, num_workers=1, batch_size=2))
    trainer_with(max_steps=2).fit(model := TrainingRecorder(), datamodule=data)
    assert len(model.samples) == 4
    window = data.sample(episode=8, start=2)
    assert read_paint(window["images"][0])[:, :2].tolist() == [[row, 8] for row in range(2, 15, 3)]
    np.testing.assert_allclose(data.processor().decode(window["action"][0, :6])["action"][:, 0], range(2, 8), atol=1e-5)
