"""The training loader: workers, memory and ranks change nothing that it gives."""

import numpy as np
import pytest
import torch

from cotrain import CotrainError
from cotrain.testing import Episode, write_dataset
from tests.painted import CAMERAS, FAST, RAW, grid_views, paint, read_paint
from tests.stream.recording import Recorder, batches_of, digests, stream_of, trainer_with


@pytest.mark.parametrize(
    "setting",
    [
        {"num_workers": 3, "frame_cache_mb": 0.1},
        {"num_workers": "auto"},
        {"frame_cache_mb": 0},
        {"frame_cache_mb": 0.05},
        {"batches_per_epoch": 1},
    ],
)
def test_workers_memory_and_epochs_never_change_the_stream(mixed, setting):
    assert stream_of(mixed(**setting), 30) == stream_of(mixed(num_workers=0), 30)


def test_the_seed_changes_every_sample(mixed):
    assert not set(stream_of(mixed(), 6)) & set(stream_of(mixed(seed=1), 6))


def test_ranks_take_slices_of_one_global_batch(mixed):
    settings = {"global_batch_size": 6}
    ranks = [batches_of(mixed(**settings), 8, rank=rank, world_size=3) for rank in range(3)]
    joined = [sample for step in zip(*ranks, strict=True) for batch in step for sample in digests(batch)]
    assert joined == stream_of(mixed(**settings), 8)


def test_the_rank_is_the_strategys_data_parallel_one(mixed, monkeypatch):
    trainer, model = trainer_with(max_steps=2, limit_val_batches=0), Recorder()
    monkeypatch.setattr(type(trainer), "distributed_sampler_kwargs", {"rank": 1, "num_replicas": 2})
    trainer.fit(model, datamodule=mixed())
    assert model.samples == stream_of(mixed(), 2, rank=1, world_size=2)


def test_impossible_ranks_are_refused(mixed):
    with pytest.raises(CotrainError, match="6 cannot be shared evenly among 4"):
        mixed(global_batch_size=6).train_dataloader(rank=0, world_size=4)
    with pytest.raises(CotrainError, match="Rank 2 is not one of 2"):
        mixed().train_dataloader(rank=2, world_size=2)


def test_sample_at_rebuilds_any_batch_and_moves_nothing(mixed):
    data = mixed(batch_size=3, language_dropout_prob=0.5)
    batches = batches_of(data, 12)
    for batch in batches:
        assert digests(data.sample_at(batch["position"])) == digests(batch)
    for positions in (4, np.int64(4), [4], range(4, 5), iter([4]), torch.tensor(4)):
        assert digests(data.sample_at(positions)) == digests(batches[1])[1:2]
    assert data.position == 36

    elsewhere = mixed(batch_size=1, language_dropout_prob=0.5)
    elsewhere.load_state_dict(data.state_dict())
    assert digests(elsewhere.sample_at(batches[-1]["position"])) == digests(batches[-1])


@pytest.mark.parametrize("positions", [-1, [1.5], [], True])
def test_sample_at_refuses_what_is_no_position(mixed, positions):
    with pytest.raises(CotrainError, match="whole numbers from 0"):
        mixed().sample_at(positions)


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_user_keeps_of_a_batch_is_never_painted_over(mixed, workers):
    ways = [lambda images: images, lambda images: images[1, 2:], lambda images: images.numpy()[0], torch.Tensor.detach]
    kept, addresses = [], set()
    for number, batch in enumerate(mixed(num_workers=workers, batches_per_epoch=64).train_dataloader()):
        addresses.add(batch["images"].data_ptr())
        if number % 8 == 0:
            keep = ways[number // 8 % len(ways)]
            kept.append((keep(batch["images"]), np.array(keep(batch["images"]).tolist())))
    assert len(addresses) < 20  # memory was used again, so there was something to get wrong
    assert all(np.array_equal(view, copy) for view, copy in kept)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_cameras_resolutions_and_widths_mix_in_one_batch(tmp_path, small_data, batch_size):
    robots = [(1, (24, 32), 2), (3, (48, 80), 7), (2, (36, 48), 0)]
    entries = []
    for place, (cameras, size, width) in enumerate(robots):
        videos = {
            f"observation.images.{name}": np.array([paint(row, place, camera, *size) for row in range(30)])
            for camera, name in enumerate(CAMERAS[:cameras])
        }
        rows = np.arange(30, dtype=np.float32)[:, None].repeat(width, axis=1)
        episode = Episode(videos, {"observation.state": rows, "action": rows} if width else {}, ["wave"] * 30)
        root = write_dataset(tmp_path / str(place), [episode], encoding=FAST)
        entries.append({"path": root, "embodiment": RAW if width else None})

    seen = set()
    for batch in batches_of(small_data(*entries, batch_size=batch_size), 40 // batch_size):
        assert batch["images"].shape == (batch_size, 5, 48, 64, 3)
        assert batch["images"].is_contiguous()
        for row, place in enumerate(batch["dataset_index"].tolist()):
            (cameras, _, width), frames = robots[place], batch["frame_index"][row].tolist()
            views = grid_views(batch["images"][row]) if cameras > 1 else [batch["images"][row]]
            for camera, view in enumerate(views[:cameras]):
                assert read_paint(view).tolist() == [[frame, place, camera] for frame in frames]
            assert not any(view.any() for view in views[cameras:])  # nothing is left of the canvas's last use
            assert batch["view_mask"][row].tolist() == [camera < cameras for camera in range(3)]
            assert batch["action_mask"][row].sum(dim=1).tolist() == [width] * 12
            assert batch["action"][row, 0].sum() == frames[0] * width
            assert batch["has_real_action"][row] == bool(width)
            seen.add(place)
    assert seen == {0, 1, 2}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pinned_batches_reach_the_gpu_unchanged(mixed):
    copies = []
    for batch in mixed(pin_memory=True, batches_per_epoch=30).train_dataloader():
        assert all(value.is_pinned() for value in batch.values())
        copies.append({key: value.cuda(non_blocking=True) for key, value in batch.items()})
    samples = [sample for batch in copies for sample in digests({key: value.cpu() for key, value in batch.items()})]
    assert samples == stream_of(mixed(pin_memory=False), 30)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_pinning_without_cuda_is_refused(mixed):
    with pytest.raises(CotrainError, match="needs CUDA"):
        mixed(pin_memory=True).train_dataloader()
