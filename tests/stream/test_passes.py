"""The three properties of `order: passes`, over seeded random mixtures. Arithmetic only."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from cotrain.formats.index import ScannedEpisode
from cotrain.recipe.mixture import Sampling
from cotrain.sampling.batches import rank_positions
from cotrain.sampling.passes import Passes
from cotrain.sampling.plan import lane_count
from cotrain.sampling.shares import Shares
from tests.stream.test_plan import datasets_at, index_of, plan_of, starts_of, worst_share_error

ROWS = 13  # of a whole window
SAMPLES = 2500


def expected_starts(length):
    return range(max(1, length - ROWS + 1))


def window_at(plan, position):
    pick = plan.pick(position)
    return pick.dataset, pick.episode, pick.starts[0]


@pytest.mark.parametrize("seed", range(24))
def test_random_mixtures_have_the_three_properties(seed):
    rng = np.random.default_rng(seed)
    longest = rng.choice([6, 30, 150], rng.integers(1, 5))  # a dataset may have only short episodes
    lengths = [rng.integers(1, most, rng.integers(1, 7)).tolist() for most in longest]
    weights = rng.uniform(0.5, 2, (2, len(lengths)))
    schedules = [{0: first, 1500: last if seed % 3 == 0 else first} for first, last in weights.T]
    ranks, batch_size, accumulation = (int(rng.integers(1, most)) for most in (4, 4, 3))
    step = ranks * batch_size * accumulation
    shares = Shares.of(schedules, list(map(str, lengths)))

    def fresh_plan():
        sampling = Sampling(windows_per_visit=[16, 16, 5, 1][seed % 4], tile_steps=[96, 20][seed % 2])
        starts = [starts_of(index_of(*episodes)) for episodes in lengths]
        return Passes(starts, shares, sampling, seed=seed, lanes=lane_count("passes", ranks * batch_size, accumulation))

    plan = fresh_plan()
    stream = [window_at(plan, position) for position in range(SAMPLES)]

    # Each pass gives every episode its steps' worth, spread evenly over its starts.
    for dataset, episodes in enumerate(lengths):
        own, steps = [window[1:] for window in stream if window[0] == dataset], sum(episodes)
        assert plan.passes(SAMPLES)[dataset] == len(own) / steps
        for first in range(0, len(own) - steps + 1, steps):
            seen = Counter(own[first : first + steps])
            for episode, length in enumerate(episodes):
                counts = [seen[episode, start] for start in expected_starts(length)]
                assert sum(counts) == length
                assert 1 <= min(counts) >= max(counts) - 1

    # The windows of a visit are 16 optimizer steps apart, and on one rank.
    by_visit = defaultdict(list)
    for first in range(0, SAMPLES, ranks * batch_size):
        for rank in range(ranks):
            for position in rank_positions(first, rank, batch_size):
                by_visit[plan.turn(position).visit].append((position // step, rank))
    for steps, owners in (zip(*windows, strict=True) for windows in by_visit.values()):
        assert np.diff(steps).min(initial=16) >= 16
        assert len(set(owners)) == 1

    # Shares hold, and a position is found without those before it.
    counts = np.bincount([dataset for dataset, *_ in stream], minlength=len(lengths))
    late = plan.lanes * plan.windows_per_visit / 2 * abs(shares.at(0) - shares.at(SAMPLES))  # read as a visit begins
    assert (abs(counts - shares.samples_before(SAMPLES)) <= 0.03 * SAMPLES + late).all()
    for position in rng.integers(SAMPLES, size=8).tolist():
        assert window_at(fresh_plan(), position) == stream[position]


def test_each_pass_is_shuffled_anew():
    plan = plan_of("passes", [1], starts=starts_of(index_of(*[32] * 50)))
    episodes = np.array([plan.pick(position).episode for position in range(3 * 1600)]).reshape(3, -1)
    assert abs(np.corrcoef([*episodes, np.arange(1600)]) - np.eye(4)).max() < 0.3


def test_spans_count_on_their_own_and_barred_starts_never_come():
    index = index_of(ScannedEpisode(50, spans=[(0, ("a",)), (20, ("b",)), (24, ("c",))]))
    starts = starts_of(replace(index, barred_starts={0: np.array([0, 5, 37, 45])}))
    plan = plan_of("passes", [1], starts=starts)
    seen = Counter(plan.pick(position).starts[0] for position in range(46))
    assert seen.keys() == {*range(14), 20, *range(24, 38)} - {0, 5, 37}
    assert [sum(seen[start] for start in span) for span in (range(20), range(20, 24), range(24, 50))] == [18, 4, 24]


@pytest.mark.parametrize(
    ("weights", "global_batch", "first"),
    [((1, 1), 1, 0), ((97, 2, 1, 0), 17, 10**9), (tuple(range(1, 21)), 100, 10**12), ((5, 3, 2), 1024, 0)],
)
def test_shares_hold_over_short_and_long_runs(weights, global_batch, first):
    starts = starts_of(index_of(10**15))  # so long that no visit spans two passes
    plan = plan_of("passes", weights, lanes=lane_count("passes", global_batch), starts=starts)
    taken = np.array([plan.passes(position) * 10**15 for position in range(first, first + 100_001, 2_000)])
    due = np.array(weights) / sum(weights)
    assert abs(np.diff(taken, axis=0) / 2_000 - due).max() <= 0.03
    assert abs((taken[-1] - taken[0]) / 100_000 - due).max() <= 0.002


def test_no_rank_is_tied_to_a_dataset():
    plan = plan_of("passes", [1, 1], lanes=lane_count("passes", 2))
    first_rank = np.fromiter(datasets_at(plan, range(0, 16_000, 2)), int)
    assert worst_share_error(first_rank, [1, 1], 4_000) < 30  # it would be 50; there are 31 independent draws in each
