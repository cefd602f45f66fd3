"""The frame cache saves decoding, within its budget, and never changes a byte."""

import mmap
from itertools import islice

import av
import numpy as np
import pytest

from cotrain import CotrainDataset, CotrainStream
from cotrain.testing import write_video
from tests.formats.clip_files import write_files
from tests.painted import FAST, paint, painted_dataset
from tests.stream.recording import digests


def samples_of(stream, batches):
    return [sample for batch in islice(stream, batches) for sample in digests(batch)]


@pytest.fixture
def opened(monkeypatch):
    """The videos that this process opens."""
    calls, real = [], av.open
    monkeypatch.setattr(av, "open", lambda *arguments, **options: calls.append(1) or real(*arguments, **options))
    return calls


@pytest.mark.parametrize("seed", range(6))
def test_the_stream_is_the_same_for_any_batch_size_ranks_workers_and_cache(mixed, seed):
    rng = np.random.default_rng(seed)
    recipe = mixed(seed=seed, window={"history": [-4], "goal": [1, 20]} if seed % 2 else {}).recipe
    expected = samples_of(CotrainStream(recipe, batch_size=1, frame_cache_mb=0), 180)
    size, ranks = int(rng.choice([1, 2, 5])), int(rng.choice([1, 2, 3]))
    keys = {"batch_size": size, "num_workers": seed % 3, "frame_cache_mb": ["auto", 0.15, 0.05][seed // 2]}
    seen = []
    for rank in range(ranks):
        with CotrainStream(recipe, rank=rank, world_size=ranks, **keys) as stream:
            seen += samples_of(stream, 180 // (size * ranks))
    assert sorted(seen) == sorted(expected)


def test_data_that_fits_is_decoded_no_more_after_a_pass(roots, small_recipe, opened):
    stream, dataset = CotrainStream(small_recipe(roots[0], batch_size=10)), CotrainDataset(small_recipe(roots[0]))
    samples_of(stream, 14)
    assert len([dataset[index] for index in range(len(dataset))]) and opened
    opened.clear()
    samples_of(stream, 14)
    assert len([dataset[index] for index in range(len(dataset))]) and not opened


def test_workers_share_it_with_each_other_and_with_their_replacements(tmp_path, small_recipe):
    root = painted_dataset(tmp_path / "arm", lengths=(40, 40))
    recipe = small_recipe(root, batch_size=10, on_error={"retry_seconds": 0})
    expected = samples_of(CotrainStream(recipe), 24)
    with CotrainStream(recipe, num_workers=2) as stream:
        seen = samples_of(stream, 8)
        (root / "videos").rename(tmp_path / "away")
        assert seen + samples_of(stream, 16) == expected


@pytest.mark.parametrize(("megabytes", "most_bytes"), [(0.1, 0.1 * 2**20 + 16384), (0.02, 0)])
def test_it_keeps_to_its_budget_and_takes_none_for_a_low_hit_rate(
    roots, small_recipe, monkeypatch, megabytes, most_bytes
):
    stream, shared, real = CotrainStream(small_recipe(roots[0], frame_cache_mb=megabytes)), [], mmap.mmap

    def noted(descriptor, size, *arguments, **options):
        shared.append(size * (descriptor >= 0))
        return real(descriptor, size, *arguments, **options)

    monkeypatch.setattr(mmap, "mmap", noted)
    samples_of(stream, 140)  # whose frames take 0.3 MiB
    assert most_bytes / 2 <= sum(shared) <= most_bytes


def test_clips_of_other_sizes_and_videos_that_end_early_are_the_same(tmp_path, small_recipe):
    write_files(clips := tmp_path / "clips", {f"{number}.txt": "waves" for number in range(3)})
    for number, size in enumerate([(24, 32), (32, 24), (48, 64)]):
        write_video(clips / f"{number}.mp4", np.array([paint(row, number, 0, *size) for row in range(20)]), 10, FAST)
    root = painted_dataset(tmp_path / "arm", lengths=(20, 20))
    video = next(root.rglob("episode_000001.mp4"))
    write_video(video, np.array([paint(row, 1, 0) for row in range(19)]), 15, FAST)
    recipe = small_recipe(clips, root, batch_size=10)
    batches = list(islice(CotrainStream(recipe), 20))
    assert not all(batch["frame_mask"].all() for batch in batches)
    assert samples_of(batches, 20) == samples_of(CotrainStream(recipe, frame_cache_mb=0), 20)
