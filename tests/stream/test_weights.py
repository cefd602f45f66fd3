"""Weights that change during a run, or as it is resumed, leave each dataset's progress alone."""

import json
import time
from collections import Counter
from itertools import islice
from uuid import uuid4

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from cotrain import CotrainError, CotrainStream, register_transform
from tests.painted import RAW
from tests.stream.recording import TrainingRecorder, digests, trainer_with


def windows_of(stream, batches):
    keys = ("dataset_index", "episode_index")
    rows = [torch.stack([*map(batch.get, keys), batch["frame_index"][:, 0]], 1) for batch in islice(stream, batches)]
    return [tuple(row) for row in torch.cat(rows).tolist()]


def own(windows, dataset):
    return [window[1:] for window in windows if window[0] == dataset]


@pytest.fixture
def stream_of(roots, small_recipe):
    def make(*entries, state=None, **keys):
        return CotrainStream(small_recipe(*(entries or roots), **{"batch_size": 12} | keys), state=state)

    return make


@pytest.mark.parametrize("num_workers", [0, 1])
def test_set_weights_holds_from_the_next_batch_and_is_in_the_state(stream_of, num_workers):
    with stream_of(num_workers=num_workers) as stream:
        first = next(stream)
        stream.set_weights({"arm": 3})
        state = json.loads(json.dumps(stream.state_dict()))
        later = list(islice(stream, 4))
        assert [Counter(batch["dataset_index"].tolist()) for batch in (first, later[0])] == [{0: 6, 1: 6}, {0: 9, 1: 3}]
        assert stream.passes == {"arm": 42 / 140, "hand": 18 / 70}
    resumed = stream_of(state=state)
    assert list(map(digests, islice(resumed, 4))) == list(map(digests, later))
    assert digests(resumed.sample_at(range(24))) == digests(first) + digests(later[0])


def test_weights_keep_the_scale_of_the_recipe_that_resumes(stream_of, roots):
    stream = stream_of(*({"path": root, "weight": 10} for root in roots), state=stream_of().state_dict())
    stream.set_weights({"arm": 20})
    assert Counter(next(stream)["dataset_index"].tolist()) == {0: 8, 1: 4}


def test_a_worker_skips_what_was_queued_under_other_weights(stream_of, tmp_path):
    @register_transform("slowly noted")
    def noted(sample, rng):
        time.sleep(0.05)
        (tmp_path / uuid4().hex).touch()
        return sample

    with stream_of(num_workers=1, batch_size=1, transforms=["slowly noted"]) as stream:
        for weight in range(2, 12):
            stream.set_weights({"arm": weight})
            next(stream)
    assert len(list(tmp_path.iterdir())) < 50  # of the 90 that were queued


def test_seek_takes_a_batchs_position_and_refuses_what_is_none(stream_of):
    stream = stream_of()
    first, second = islice(stream, 2)
    stream.seek(second["position"][0])
    assert digests(next(stream_of(state=stream.state_dict()))) == digests(next(stream)) == digests(second)
    with pytest.raises(CotrainError, match="whole numbers from 0"):
        stream.seek(first["position"][0] - 1)


def test_each_dataset_goes_on_with_its_pass_whatever_the_weights(stream_of):
    steady, stream, seen = windows_of(stream_of(), 20), stream_of(), []
    for weights in ({}, {"arm": 0}, {"arm": 5, "hand": torch.tensor(0.5)}):
        stream.set_weights(weights)
        seen += windows_of(stream, 3)
    for dataset in (0, 1):
        assert own(seen, dataset) == own(steady, dataset)[: len(own(seen, dataset))]


def test_a_resume_with_other_weights_or_datasets_keeps_the_progress(stream_of, roots):
    arm, hand = roots
    first = stream_of()
    windows_of(first, 5)
    state, passes, steady = first.state_dict(), first.passes, windows_of(first, 10)
    with pytest.raises(CotrainError, match="share by position"):
        stream_of(arm, {"path": hand, "weight": 5}, state=state)
    reweighted = stream_of(arm, {"path": hand, "weight": 5}, state=state, allow_changed_resume=True)
    assert reweighted.passes == passes
    assert own(windows_of(reweighted, 3), 1) == own(steady, 1)[:30]
    for entries in ([hand], [hand, {"path": arm, "name": "copy", "episodes": [0]}, arm]):
        changed = stream_of(*entries, state=state, allow_changed_resume=True)
        assert changed.passes == {name: passes.get(name, 0) for name in changed.dataset_names}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"leg": 1}, "no dataset 'leg'.*arm, hand"),
        ({"arm": -1}, "weight of arm is -1"),
        ({"arm": float("nan")}, "weight of arm is nan"),
        ({"arm": "2"}, "weight of arm is '2'"),
        ({"arm": 0}, "all zero"),
        ({"hand": 1}, "every episode is held out"),
    ],
)
def test_wrong_weights_are_refused_and_change_nothing(stream_of, roots, weights, message):
    stream = stream_of(
        {"path": roots[0], "embodiment": RAW},
        {"path": roots[1], "embodiment": RAW, "weight": 0, "validation_episodes": ["0:3"]},
    )
    state = stream.state_dict()
    with pytest.raises(CotrainError, match=message):
        stream.set_weights(weights)
    assert stream.state_dict() == state


def test_a_callback_may_set_them_for_each_epoch_of_a_run_that_is_resumed(mixed, tmp_path):
    class Curriculum(Callback):
        def on_train_epoch_start(self, trainer, _):
            trainer.datamodule.set_weights({"arm": trainer.current_epoch**2})

    def fit(epochs, *callbacks, **keys):
        trainer = trainer_with(Curriculum(), *callbacks, max_epochs=epochs, limit_val_batches=0)
        trainer.fit(model := TrainingRecorder(), datamodule=mixed(), **keys)
        return model.samples

    before = fit(2, ModelCheckpoint(tmp_path, save_last=True))
    assert before + fit(3, ckpt_path=tmp_path / "last.ckpt") == fit(3)
