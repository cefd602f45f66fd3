"""Summaries of streams, within the memory bound and beyond it."""

import tracemalloc

import numpy as np
import pytest

from cotrain.statistics.summary import QUANTILES
from cotrain.statistics.summary import summarize as summarize_portions

ROWS = 100_000


def summarize(read, memory):
    return summarize_portions(lambda portion, remarks: read(), [1], memory)[0]


def hard_columns(seed):
    rng = np.random.default_rng(seed)
    normal, chance = rng.normal(size=ROWS), rng.random(ROWS)
    return {
        "normal": normal,
        "outliers": np.where(chance < 0.004, 1e12 * normal, normal),
        "outliers at the quantile": np.where(np.arange(ROWS) % 100 == 0, 1e9, normal),
        "heavy tails": rng.standard_cauchy(ROWS),
        "many magnitudes": np.exp(30 * normal),
        "ties": rng.integers(0, 4, ROWS),
        "rarely closed": chance < 0.005,
        "large offset": 1e9 + 1e-3 * normal,
        "sorted": np.sort(normal),
        "two far ranges": normal + 1e6 * (np.arange(ROWS) >= ROWS // 2),
        "tiny": 1e-300 * normal,
        "constant": np.full(ROWS, 0.1),
    }


@pytest.mark.parametrize(("memory", "tolerance"), [(1e9, 0), (1e6, 1e-3), (1e4, 1e-3), (1, 1e-3)])
def test_quantiles_and_moments(memory, tolerance):
    columns = hard_columns(0)
    rows = np.stack(list(columns.values()), axis=1)
    summary = summarize(lambda: (("x", chunk) for chunk in np.array_split(rows, 37)), memory)["x"]
    for at, name in enumerate(columns):
        values, found = rows[:, at], {key: numbers[at] for key, numbers in summary.items()}
        expected = {key: np.quantile(values, level) for key, level in QUANTILES.items()}
        for key in QUANTILES:
            assert abs(found[key] - expected[key]) <= tolerance * (expected["q99"] - expected["q01"]), (name, key)
        assert (found["min"], found["max"]) == (values.min(), values.max())
        assert found["std"] == pytest.approx((values - values[0]).std(), rel=1e-6, abs=0), name
        assert found["mean"] == pytest.approx(values.mean(), rel=1e-9, abs=0), name


def test_memory_does_not_grow_with_the_data():
    passes = []

    def read():
        passes.append(rng := np.random.default_rng(0))
        return (("x", rng.normal(size=(1000, 8))) for _ in range(300))  # 19 MB

    summarize(lambda: [("x", np.eye(8))], 1)  # compiles
    tracemalloc.start()
    try:
        summarize(read, 1e6)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2e6
    assert len(passes) <= 2  # so little memory leaves the first histogram coarse


@pytest.mark.parametrize(("later_scale", "expected_passes"), [(1, 1), (0.7, 1), (3, 1), (100, 2), (1e-4, 2)])
def test_one_pass_is_enough_unless_the_start_is_unlike_the_rest(later_scale, expected_passes):
    rows = np.random.default_rng(0).normal(size=(4_000_000, 1))
    rows[201_000:] *= later_scale
    passes = []

    def read():
        passes.append(1)
        return (("x", rows[at : at + 1000]) for at in range(0, len(rows), 1000))

    summary = summarize(read, 1.6e6)["x"]
    expected = np.quantile(rows, list(QUANTILES.values()))
    found = [summary[key][0] for key in QUANTILES]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * (expected[-1] - expected[0]))
    assert len(passes) == expected_passes


def test_a_small_stream_stays_exact_beside_one_that_does_not_fit():
    rows = np.random.default_rng(0).normal(size=(ROWS, 4))
    chunks = [pair for chunk in np.array_split(rows, 50) for pair in (("small", chunk[:20]), ("large", chunk))]
    small = np.concatenate([chunk for name, chunk in chunks if name == "small"])
    np.testing.assert_array_equal(summarize(lambda: chunks, 1e6)["small"]["q99"], np.quantile(small, 0.99, axis=0))


def test_values_near_the_largest_float_end_the_search():
    rows = np.random.default_rng(0).uniform(-1, 1, (ROWS, 1)) * 1.79e308
    with np.errstate(all="ignore"):  # the variance overflows, which the normaliser refuses
        summary = summarize(lambda: (("x", chunk) for chunk in np.array_split(rows, 37)), 1e4)["x"]
    assert summary["q90"][0] == pytest.approx(np.quantile(rows, 0.9), abs=3.5e305)
