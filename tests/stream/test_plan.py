"""The plan on its own: arithmetic, with no dataset and no video."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from cotrain.formats.index import EpisodeIndex, IndexBuilder, ScannedEpisode
from cotrain.recipe.mixture import Sampling, Window
from cotrain.sampling.batches import evaluation_batches, rank_positions
from cotrain.sampling.passes import Passes
from cotrain.sampling.plan import lane_count
from cotrain.sampling.shares import Shares
from cotrain.sampling.visits import Visits
from cotrain.sampling.windows import Starts, WindowShape

WINDOW = Window(blocks=2, block_steps=6, frame_stride=3)


def index_of(*episodes):
    scanned = [ScannedEpisode(one) if isinstance(one, int) else one for one in episodes]
    return EpisodeIndex.from_arrays(IndexBuilder(np.arange(len(scanned))).add(enumerate(scanned)).finished(), "", {})


def starts_of(index, window=WINDOW):
    return Starts.of(index, np.ones(len(index.ids), bool), WindowShape.of(window))


ORDERS = {"passes": Passes, "visits": Visits}
in_each_order = pytest.mark.parametrize("order", ORDERS)


def plan_of(order, weights, *, lanes=16, seed=42, starts=None, **sampling):
    shares = Shares.of([{0: weight} for weight in weights], [str(index) for index in range(len(weights))])
    starts = starts or starts_of(index_of(40, 60))
    return ORDERS[order]([starts] * len(weights), shares, Sampling(**sampling), seed=seed, lanes=lanes)


def datasets_at(plan, positions):
    by_visit = {}
    for position in positions:
        if (turn := plan.turn(position)).visit not in by_visit:
            by_visit[turn.visit] = plan.pick(position).dataset
        yield by_visit[turn.visit]


def worst_share_error(datasets, weights, span):
    """In points, over every run of `span` samples and every dataset."""
    worst = 0
    for dataset, share in enumerate(np.array(weights) / sum(weights)):
        counts = np.concatenate([[0], np.cumsum(datasets == dataset)])
        worst = max(worst, np.abs((counts[span:] - counts[:-span]) / span - share).max())
    return 100 * worst


@pytest.mark.parametrize(
    ("weights", "seed", "global_batch", "first"),
    [
        ((1, 1), 42, 1, 0),
        ((3, 1, 1), 0, 6, 0),
        ((97, 2, 1, 0), 1, 17, 10**9),
        ((0.382, 0.618), 2, 32, 0),
        (tuple(range(1, 21)), 3, 100, 10**12),
        ((5, 3, 2), 4, 1024, 0),
    ],
)
def test_under_visits_shares_hold_over_short_and_long_runs(weights, seed, global_batch, first):
    plan = plan_of("visits", weights, lanes=lane_count("visits", global_batch), seed=seed)
    datasets = np.fromiter(datasets_at(plan, range(first, first + 110_000)), int)
    assert worst_share_error(datasets, weights, 2_000) <= 3
    assert worst_share_error(datasets, weights, 100_000) <= 0.2
    assert set(datasets.tolist()) == {index for index, weight in enumerate(weights) if weight}


@pytest.mark.parametrize("lanes", [1, 3, 16, 18, 50])
@pytest.mark.parametrize("windows", [1, 5, 16])
@in_each_order
def test_each_visit_has_one_lane_and_gives_each_window_once(order, lanes, windows):
    plan, end = plan_of(order, [1], lanes=lanes, windows_per_visit=windows), 4 * lanes * windows
    by_visit = {}
    for position in range(end):
        turn = plan.turn(position)
        assert position == turn.first_position + turn.nth * lanes
        assert by_visit.setdefault(turn.visit, turn.first_position) == turn.first_position
    assert len(set(by_visit.values())) == len(by_visit)
    assert sorted(by_visit) == list(range(min(by_visit), max(by_visit) + 1))


@in_each_order
def test_visits_do_not_end_together(order):
    plan = plan_of(order, [1], lanes=16)
    for first in range(0, 640, 16):
        assert sum(plan.turn(position).nth == 0 for position in range(first, first + 16)) == 1


def test_1024_ranks_and_200_datasets_share_no_position_and_no_visit():
    plan, owners, positions = plan_of("visits", [1] * 200, lanes=lane_count("visits", 1024)), {}, []
    for first in range(10**9, 10**9 + 20 * 1024, 1024):
        for rank in range(1024):
            for position in rank_positions(first, rank, 1):
                positions.append(position)
                assert owners.setdefault(plan.turn(position).visit, rank) == rank
    assert positions == list(range(10**9, 10**9 + 20 * 1024))
    assert set(datasets_at(plan, positions)) == set(range(200))


@pytest.mark.parametrize("tile_steps", [128, 7])
def test_episodes_are_drawn_by_length_and_starts_uniformly(tile_steps):
    lengths = (8, 13, 14, 30, 75)
    starts, rng, draws = starts_of(index_of(*lengths)), np.random.default_rng(0), 8000
    visits = [starts.draw(rng, 16, tile_steps) for _ in range(draws)]
    expected = {
        (episode, start): draws * length / sum(lengths) / max(length - 12, 1)
        for episode, length in enumerate(lengths)
        for start in range(max(length - 12, 1))
    }
    for nth in (0, 15):  # a visit's windows depend on each other, so each is tested alone
        seen = Counter((episode, int(windows[nth])) for episode, windows in visits)
        assert seen.keys() == expected.keys()
        assert chisquare([seen[key] for key in expected], list(expected.values())).pvalue > 0.01
    assert max(np.ptp(windows) for _, windows in visits) < tile_steps


def test_blocks_start_under_one_instruction_and_never_at_a_barred_row():
    index = index_of(ScannedEpisode(50, spans=[(0, ("a",)), (20, ("b",)), (24, ("c",))]))
    starts, rng = starts_of(replace(index, barred_starts={0: np.array([0, 5, 37, 45])})), np.random.default_rng(0)
    seen = {start for _ in range(300) for start in starts.draw(rng, 16, 128)[1].tolist()}
    assert seen == {*range(14), 20, *range(24, 38)} - {0, 5, 37}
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
