"""CotrainStream, the two halves of a sample, and a format of a user's own."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from cotrain import CotrainCollator, CotrainDataModule, CotrainError, CotrainStream
from cotrain.render.renderer import render
from cotrain.stream.training import TrainingSamples
from tests.painted import paint, read_paint
from tests.stream.recording import TrainingRecorder, digests, stream_of, trainer_with
from tests.version_1.test_version_1 import HERE, exact_dataset, stored


def samples_of(stream, batches):
    return [sample for batch in islice(stream, batches) for sample in digests(batch)]


@pytest.mark.parametrize("order", ["passes", "visits"])
def test_the_stream_and_the_data_module_give_the_same_batches_and_load_each_others_state(mixed, order):
    data = mixed(sampling={"order": order})
    stream = CotrainStream(data.recipe)
    assert samples_of(stream, 9) == stream_of(data, 9)
    assert stream.state_dict() == data.state_dict()

    later_stream, later_data = CotrainStream(data.recipe), mixed(sampling={"order": order})
    later_stream.load_state_dict(json.loads(json.dumps(data.state_dict())))
    later_data.load_state_dict(stream.state_dict())
    assert samples_of(later_stream, 4) == stream_of(later_data, 4) == samples_of(stream, 4)


def test_ranks_share_out_one_stream(mixed):
    recipe = mixed().recipe
    ranks = [CotrainStream(recipe, rank=rank, world_size=2, batch_size=3) for rank in range(2)]
    joined = [sample for _ in range(5) for rank in ranks for sample in samples_of(rank, 1)]
    assert joined == samples_of(CotrainStream(recipe, batch_size=6), 5)


def test_a_description_is_plain_data_that_renders_to_the_sample(mixed):
    stream = CotrainStream(mixed(batch_size=1).recipe)
    describe = TrainingSamples(stream.mixture, stream.mixture.plan("passes", lanes=16)).describe
    for position, batch in enumerate(islice(stream, 6)):
        description, canvas = pickle.loads(pickle.dumps(describe(position))), np.empty((1, 5, 48, 64, 3), np.uint8)
        sample = description.sample(render(description.shot, canvas), canvas)
        assert digests(CotrainCollator(stream.recipe.tokenizer)([sample])) == digests(batch)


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


def test_the_trainers_accumulation_keeps_a_visits_windows_16_steps_apart(mixed, caplog):
    data = mixed()
    trainer_with(max_steps=1, accumulate_grad_batches=3, limit_val_batches=0).fit(TrainingRecorder(), datamodule=data)
    assert data.state_dict()["lanes"] == 16 * 2 * 3
    assert "steps apart" not in caplog.text
    next(CotrainStream(data.recipe, accumulation=3, sampling={"lanes": 12}))
    assert "only 2 optimizer steps apart" in caplog.text


def test_a_released_run_keeps_its_order_through_later_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setenv("PAINTED", str(exact_dataset(tmp_path)))
    first, second = (CotrainStream(HERE / "mix.yaml", num_workers=0) for _ in range(2))
    first.load_state_dict(stored("state.json"))
    next(first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict()["order"] == "visits"
    assert samples_of(second, 3) == samples_of(first, 3)
    with pytest.raises(CotrainError, match=r"sampling\.order: visits -> passes"):
        CotrainStream(HERE / "mix.yaml", sampling={"order": "passes"}).load_state_dict(first.state_dict())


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
