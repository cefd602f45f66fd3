"""The sampler on its own, over seeded random mixtures: arithmetic, with no dataset and no video."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from cotrain.formats.episode_index import EpisodeIndex, IndexBuilder, ScannedEpisode
from cotrain.loader.validation import evaluation_batches
from cotrain.recipe.sample_format import Window
from cotrain.sampling.sampler import Phase, Sampler
from cotrain.sampling.windows import WindowIndex, WindowShape

WINDOW = Window(blocks=2, block_steps=6, frame_stride=3)
SAMPLES = 2500


def index_of(*episodes):
    scanned = [ScannedEpisode(episode) if isinstance(episode, int) else episode for episode in episodes]
    return EpisodeIndex.from_arrays(IndexBuilder(np.arange(len(scanned))).add(enumerate(scanned)).finished(), "", {})


def starts_of(index, window=WINDOW):
    return WindowIndex.of(index, np.ones(len(index.ids), bool), WindowShape.of(window))


def sampler_of(weights, starts=None, seed=42):
    schedules = [weight if isinstance(weight, dict) else {0: weight} for weight in weights]
    return Sampler([starts or starts_of(index_of(40, 60))] * len(weights), [Phase.first(schedules)], seed)


def datasets_at(sampler, positions):
    return np.array([sampler[position].dataset for position in positions])


def expected_starts(length):
    """Those of a whole window of 13 rows, and those in the first block from which a block and its last frame remain."""
    return [start for start in range(length) if start + 13 <= length or (start < 6 and start + 7 <= length)] or [0]


@pytest.mark.parametrize("seed", range(24))
def test_random_mixtures_have_whole_passes_and_exact_shares(seed):
    rng = np.random.default_rng(seed)
    longest = rng.choice([6, 30, 150], rng.integers(1, 6))  # a dataset may have only short episodes
    lengths = [rng.integers(1, most, rng.integers(1, 7)).tolist() for most in longest]
    starts = [starts_of(index_of(*episodes)) for episodes in lengths]
    first, second = rng.uniform(0.1, 2, (2, len(lengths)))
    change = int(rng.integers(1, SAMPLES))

    def fresh():
        sampler = Sampler(starts, [Phase.first([{0: weight} for weight in first])], seed)
        return sampler.reweighted(change, [{0: weight} for weight in second])

    sampler = fresh()
    stream = [sampler[position] for position in range(SAMPLES)]
    for dataset, episodes in enumerate(lengths):
        own, steps = [(index.episode, index.start) for index in stream if index.dataset == dataset], sum(episodes)
        assert sampler.taken(SAMPLES)[dataset] == len(own)
        for begin in range(0, len(own) - steps + 1, steps):
            seen = Counter(own[begin : begin + steps])
            for episode, length in enumerate(episodes):
                counts = [seen[episode, start] for start in expected_starts(length)]
                assert sum(counts) == length
                assert 1 <= min(counts) >= max(counts) - 1

    is_own = np.array([index.dataset for index in stream])[:, None] == np.arange(len(lengths))
    for part, weights in ((is_own[:change], first), (is_own[change:], second)):
        assert abs((part - weights / weights.sum()).cumsum(axis=0)).max() < 4  # samples, at every position
    for position in rng.integers(SAMPLES, size=8).tolist():
        assert fresh()[position] == stream[position]


def test_simple_ratios_are_met_to_the_sample():
    assert sampler_of([3, 1, 2, 0]).taken(12 * 10**9) == [6 * 10**9, 2 * 10**9, 4 * 10**9, 0]


@pytest.mark.parametrize(("weights", "first"), [((97, 2, 1, 0), 10**9), (tuple(range(1, 501)), 10**12)])
def test_shares_hold_far_into_the_stream(weights, first):
    counts = np.bincount(datasets_at(sampler_of(weights), range(first, first + 3000)), minlength=len(weights))
    assert abs(counts - 3000 * np.array(weights) / sum(weights)).max() < 6
    assert not counts[np.array(weights) == 0].any()


def test_a_schedule_is_followed_without_delay():
    sampler = sampler_of([1, {1000: 0, 3000: 3, 5000: 0}])
    datasets, weight = datasets_at(sampler, range(6000)), np.interp(np.arange(6000), [1000, 3000, 5000], [0, 3, 0])
    assert abs((datasets - weight / (1 + weight)).cumsum()).max() < 25
    assert not datasets[:1000].any() and not datasets[5000:].any()
    assert sampler.taken(6000)[1] == datasets.sum()


def test_a_small_share_is_met_although_the_weights_are_set_for_every_batch():
    sampler = sampler_of([99, 1])
    for position in range(4, 8000, 4):
        sampler = Sampler(sampler._starts, sampler.phases[-1:], 42).reweighted(position, [{0: 99}, {0: 1}])
    assert 55 < sampler.taken(8000)[1] < 105


def test_windows_are_independent_and_each_pass_is_shuffled_anew():
    sampler = sampler_of([1], starts_of(index_of(*[32] * 50)))
    episodes = np.array([sampler[position].episode for position in range(3 * 1600)]).reshape(3, -1)
    assert abs(np.corrcoef([*episodes, np.arange(1600)]) - np.eye(4)).max() < 0.1
    for lag in range(1, 300):
        assert (episodes[:, lag:] == episodes[:, :-lag]).mean() < 2 / 50


def test_no_rank_is_tied_to_a_dataset():
    for weights in ([1, 1], [7, 1]):
        by_rank = datasets_at(sampler_of(weights), range(16_000)).reshape(-1, 8).mean(axis=0)
        assert by_rank == pytest.approx(1 / sum(weights), abs=0.05)


def starts_seen(length, barred=(), **window):
    index = replace(index_of(length), barred_starts={0: np.array(barred, np.int64)})
    starts = starts_of(index, Window(**window))
    sampler = sampler_of([1], starts)
    return sorted({sampler[position].start for position in range(starts.steps)})


@pytest.mark.parametrize(
    ("length", "keys", "expected"),
    [
        (200, {}, range(104)),
        (110, {}, range(24)),
        (60, {}, range(24)),
        (38, {}, range(14)),
        (20, {}, [0]),
        (38, {"barred": [0]}, range(1, 14)),
        (25, {"barred": [0]}, [1]),
        (60, {"barred": range(30)}, [30]),
        (20, {"barred": range(20)}, []),
        (110, {"short": "drop"}, range(14)),
        (60, {"short": "drop"}, []),
        (80, {"min_blocks": 3}, range(8)),
    ],
)
def test_short_episodes_start_at_every_phase_of_a_block(length, keys, expected):
    assert starts_seen(length, **keys) == list(expected)


def test_spans_count_on_their_own_and_barred_starts_never_come():
    index = index_of(ScannedEpisode(50, spans=[(0, ("a",)), (20, ("b",)), (24, ("c",))]))
    starts = starts_of(replace(index, barred_starts={0: np.array([0, 5, 37, 45])}))
    sampler = sampler_of([1], starts)
    seen = Counter(sampler[position].start for position in range(46))
    assert seen.keys() == {*range(14), 20, *range(24, 38)} - {0, 5, 37} == set(starts.windows()[:, 1].tolist())
    assert [sum(seen[start] for start in span) for span in (range(20), range(20, 24), range(24, 50))] == [18, 4, 24]
    assert (starts.count, starts.short_spans) == (len(seen), 1)


@pytest.mark.parametrize("world_size", [1, 2, 7])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_evaluation_batches_hold_each_item_once_and_are_equally_many(world_size, batch_size):
    for count in range(1, 45):
        ranks = [evaluation_batches(count, rank, world_size, batch_size) for rank in range(world_size)]
        batches = [batch for rank in ranks for batch in rank]
        assert len({len(rank) for rank in ranks}) == 1
        assert sorted(item for batch in batches for item in batch) == list(range(count))
        assert max(map(len, batches)) <= batch_size
