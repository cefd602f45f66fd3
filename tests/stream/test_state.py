"""The saved state: what it refuses, and what it costs to load."""

import json
import pickle
import shutil

import av
import pytest

from cotrain import CotrainError
from tests.painted import RAW, painted_dataset
from tests.stream.damage import set_action
from tests.stream.recording import batches_of, digests, stream_of


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"seed": 7}, "seed: 42 -> 7"),
        ({"window": {"blocks": 1}}, "window.blocks: 2 -> 1"),
        ({"video": {"augment": True, "crop": 0.8}}, "video.crop: 0.9 -> 0.8"),
        ({"size_temperature": 1}, "datasets.0.share by position"),
    ],
)
def test_a_changed_recipe_is_refused_unless_allowed(mixed, caplog, change, difference):
    data = mixed()
    batches_of(data, 2)
    with pytest.raises(CotrainError, match=f"(?s){difference}.*allow_changed_resume"):
        mixed(**change).load_state_dict(data.state_dict())
    changed = mixed(**change, allow_changed_resume=True)
    changed.load_state_dict(data.state_dict())
    assert difference in caplog.text
    assert changed.position == 4
    if "size_temperature" not in change:  # new weights begin a phase
        assert stream_of(changed, 1) == stream_of(mixed(**change), 3)[4:]


def test_settings_that_leave_the_stream_alone_may_change(mixed):
    data = mixed()
    batches_of(data, 2)
    other = mixed(num_workers=0, frame_cache_mb=0, batches_per_epoch=3, on_error={"max_skip_fraction": 0.5})
    other.load_state_dict(json.loads(json.dumps(data.state_dict())))
    assert stream_of(other, 5) == stream_of(data, 5)


def test_a_changed_dataset_is_refused(roots, small_data, tmp_path):
    root = shutil.copytree(roots[0], tmp_path / "arm")
    state = small_data(root).state_dict()
    for entries, difference in [
        ([root, roots[1]], "number of datasets: 1 -> 2"),
        ([{"path": root, "exclude_episodes": [0]}], "episodes: 4 -> 3"),
        ([{"path": root, "validation_episodes": [0]}], "held-out episodes: 0 -> 1"),
        ([{"path": root, "embodiment": RAW}], "embodiment.normalize"),
        ([painted_dataset(tmp_path / "longer", lengths=(40, 30, 50, 21), cameras=2)], "steps: 140 -> 141"),
    ]:
        with pytest.raises(CotrainError, match=difference):
            small_data(*entries).load_state_dict(state)
    set_action(root, episode=2, row=5, value=9.0)
    with pytest.raises(CotrainError, match="state and action values"):
        small_data(root).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"format": "other"}, "not in the format"),
        ({"position": -1}, "lacks its position"),
        ({"phases": []}, "lacks its weights"),
    ],
)
def test_a_foreign_state_is_refused(mixed, change, message):
    data = mixed()
    with pytest.raises(CotrainError, match=message):
        data.load_state_dict(data.state_dict() | change)


def test_a_state_loaded_in_the_middle_of_an_iteration_takes_effect_at_once(mixed):
    data = mixed()
    batches = iter(data.train_dataloader())
    next(batches)
    state = data.state_dict()
    ahead = [digests(next(batches)) for _ in range(2)]
    data.load_state_dict(state)
    assert [digests(next(batches)) for _ in range(2)] == ahead
    assert len(list(batches)) == 1


def test_a_data_module_in_use_can_be_pickled(mixed):
    data = mixed(num_workers=1)
    batches = iter(data.train_dataloader())
    next(batches)
    assert stream_of(pickle.loads(pickle.dumps(data)), 1) == digests(next(batches))


def test_position_one_billion_decodes_only_its_own_windows(roots, small_data, monkeypatch):
    data = small_data(roots[1], global_batch_size=8, frame_cache_mb=0)
    data.load_state_dict(data.state_dict() | {"position": 10**9})
    data.sample()  # which reads the file's timeline
    reads, real = [], av.open
    monkeypatch.setattr(av, "open", lambda *args, **options: reads.append(args) or real(*args, **options))
    batches = iter(data.train_dataloader(rank=1, world_size=4))
    assert [next(batches)["position"].tolist() for _ in range(2)] == [[10**9 + 2, 10**9 + 3], [10**9 + 10, 10**9 + 11]]
    assert len(reads) == 4
