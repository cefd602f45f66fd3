"""Statistics of datasets: what they pool, how they are shared, pinned and cached."""

import json
import shutil

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.artifacts.statistics import statistics_json
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.statistics import owner_of
from cotrain.recipe.loading import load_mixture
from tests.model_inputs.generated import arm, dataset_of, motion_columns
from tests.painted import painted_dataset

RELATIVE = [{"step": "relative_action", "parts": ["arm"], "dims": [0, 1]}]


@pytest.fixture
def opened(small_recipe):
    def make(*roots, embodiment=None, **overrides):
        entries = [root if isinstance(root, dict) else {"path": root} for root in roots]
        entries = [{"embodiment": embodiment or arm(), **entry} for entry in entries]
        return BoundMixture.open(load_mixture(small_recipe(*entries, **overrides)))

    return make


def check(found, values):
    expected = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0), "max": values.max(0)}
    for key, numbers in (expected | {f"q{at:02}": np.quantile(values, at / 100, axis=0) for at in (1, 99)}).items():
        np.testing.assert_allclose(found[key], numbers, rtol=0, atol=1e-9, err_msg=key)


def blocks(*episodes, steps=6):
    """action[i + h] - state[i] for every whole block: [N, H, width]."""
    pairs = [(one["observation.state"], one["action"]) for one in episodes]
    return np.array(
        [action[i : i + steps] - state[i] for state, action in pairs for i in range(len(state) - steps + 1)]
    )


def test_droid_matches_dreamzeros_metadata(shared, opened):
    window = {"block_steps": 24}
    found = opened(shared / "datasets/droid_mini", embodiment="oxe_droid", window=window).statistics[0]
    expected = json.loads((shared / "reference/droid_mini/metadata.json").read_text())["oxe_droid"]["statistics"]
    for kind in ("state", "action"):
        for part in ("joint_position", "gripper_position"):
            for key, values in expected[kind][part].items():
                np.testing.assert_allclose(
                    found[kind][part][key], values, rtol=0, atol=1e-5, err_msg=f"{kind} {part} {key}"
                )


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_disjoint_episodes_give_the_true_quantiles_and_no_video_is_opened(tmp_path, opened, version):
    low, high = motion_columns(0), {name: values + 1000 for name, values in motion_columns(1).items()}
    root = dataset_of(tmp_path, low, high, version=version)
    for video in root.rglob("*.mp4"):
        video.write_bytes(b"opening this would fail")
    found = opened(root).statistics[0]
    check(found.state["arm"], np.vstack([low["observation.state"], high["observation.state"]]))
    check(found.action["arm"], np.vstack([low["action"], high["action"]]))


@pytest.mark.parametrize("per_horizon", [False, True])
def test_relative_statistics_pool_every_whole_block(tmp_path, opened, per_horizon):
    episodes = [motion_columns(0, rows=600), motion_columns(1, rows=6), motion_columns(2, rows=5)]
    root = dataset_of(tmp_path, *episodes, size=(2, 2))
    found = opened(root, embodiment=arm(steps=RELATIVE), statistics={"per_horizon": per_horizon}).statistics[0]
    action, changes = found.action["arm"], blocks(*episodes)[..., :2]
    assert action["q99"].shape == ((6, 3) if per_horizon else (3,))
    check({key: values[..., :2] for key, values in action.items()}, changes if per_horizon else changes.reshape(-1, 2))
    check({key: values[..., 2] for key, values in action.items()}, np.vstack([one["action"] for one in episodes])[:, 2])

    settings = {"per_horizon": per_horizon, "memory_mb": 0.005}
    streamed = opened(root, embodiment=arm(steps=RELATIVE), statistics=settings).statistics[0].action["arm"]
    for key, values in action.items():
        assert (np.abs(streamed[key] - values) <= 1e-3 * (action["q99"] - action["q01"])).all()


def test_sharing(tmp_path, opened):
    columns = [motion_columns(seed) for seed in range(3)]
    roots = [dataset_of(tmp_path / str(at), one) for at, one in enumerate(columns)]
    entries = [*roots[:2], {"path": roots[2], "embodiment": arm(name="other")}]
    actions = [one["action"] for one in columns]
    pooled = np.vstack(actions[:2])
    for share, expected in (("embodiment", [pooled, pooled, actions[2]]), ("dataset", actions)):
        for found, values in zip(opened(*entries, statistics={"share": share}).statistics, expected, strict=True):
            check(found.action["arm"], values)


def test_held_out_episodes_bad_rows_and_bad_tables_stay_out(tmp_path, opened, caplog):
    episodes = [motion_columns(seed) for seed in range(3)]
    episodes[0]["action"][10, 2] = np.nan
    root = dataset_of(tmp_path, *episodes)
    next(root.rglob("episode_000002.parquet")).write_bytes(b"damaged")
    steps = [{"step": "relative_action", "parts": ["arm"]}]
    for _ in ("computed", "cached"):
        caplog.clear()
        found = opened({"path": root, "validation_episodes": [1]}, embodiment=arm(steps=steps)).statistics[0]
        changes = blocks(episodes[0])
        check(found.action["arm"], changes[np.isfinite(changes).all(axis=(1, 2))].reshape(-1, 3))
        check(found.state["arm"], np.delete(episodes[0]["observation.state"], 10, axis=0))
        assert "NaN or infinity of episode(s) 0" in caplog.text
        assert "episode_000002.parquet" in caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (motion_columns(rows=5), "no episode holds one whole block"),
        (motion_columns() | {"action": np.full((30, 3), np.inf)}, "no row is readable and finite"),
    ],
)
def test_having_nothing_to_measure_is_an_error(tmp_path, opened, columns, message):
    with pytest.raises(CotrainError, match=message):
        opened(dataset_of(tmp_path, columns), embodiment=arm(steps=RELATIVE))


def test_the_cache_is_keyed_by_data_steps_and_horizon(tmp_path, opened, monkeypatch):
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "cache"))
    root, embodiment = dataset_of(tmp_path / "data", motion_columns(0), motion_columns(1)), arm(steps=RELATIVE)

    def written(*entries, **changes):
        opened(*entries or [root], **{"embodiment": embodiment, **changes})
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("statistics*/*.npz")}

    assert written() == written(seed=1, window={"blocks": 1}, embodiment=embodiment | {"normalize": "min_max"})
    assert len(written(embodiment=arm())) == 2
    assert len(written(window={"block_steps": 3})) == 3
    assert len(written(statistics={"per_horizon": True})) == 4
    assert len(written({"path": root, "exclude_episodes": [1]})) == 5
    shutil.rmtree(root)
    changed = [motion_columns(2), motion_columns(3)]
    dataset_of(root, *changed)
    check(opened(root).statistics[0].action["arm"], np.vstack([one["action"] for one in changed]))


@pytest.mark.parametrize("kind", ["own", "processor folder", "processor file", "dreamzero"])
def test_pinning(tmp_path, opened, small_data, kind):
    columns = motion_columns(0)
    trained, other = dataset_of(tmp_path / "trained", columns), dataset_of(tmp_path / "other", motion_columns(1))
    mixture, file = opened(trained), tmp_path / "pinned.json"
    text = statistics_json([(owner_of(mixture.datasets[0]), mixture.statistics[0])])
    if kind.startswith("processor"):
        small_data({"path": trained, "embodiment": arm()}).processor().save(file := tmp_path / "saved")
        file = file / "processor.json" if kind == "processor file" else file
    else:
        file.write_text(text if kind == "own" else json.dumps({"arm": json.loads(text)["datasets"]["trained"]}))
    check(opened(other, statistics={"file": file}).statistics[0].action["arm"], columns["action"])
    pinned, free = opened({"path": other, "statistics": file}, trained).statistics
    check(pinned.state["arm"], columns["observation.state"])
    check(free.state["arm"], columns["observation.state"])  # the pinned dataset is not pooled into it


def test_pinning_to_dreamzeros_own_file(shared, opened):
    file = shared / "reference/droid_mini/metadata.json"
    entry = {"path": shared / "datasets/droid_mini", "episodes": [0], "statistics": file}
    found = opened(entry, embodiment="oxe_droid").statistics[0].action["joint_position"]["q99"]
    assert found.tolist() == json.loads(file.read_text())["oxe_droid"]["statistics"]["action"]["joint_position"]["q99"]


def test_a_checkpoint_may_name_parts_by_their_aliases(tmp_path, opened):
    stored = {"a": {"q01": [0], "q99": [1]}, "b": {"q01": [2, 3], "q99": [4, 5]}}
    (tmp_path / "metadata.json").write_text(json.dumps({"arm": {"statistics": {"state": stored, "action": {}}}}))
    embodiment = arm(state=[{"name": "arm", "column": "observation.state", "aliases": [["b", "a"]]}], action=[])
    root = dataset_of(tmp_path / "data", motion_columns())
    pin = {"file": tmp_path / "metadata.json", "allow_mismatch": True}
    found = opened(root, embodiment=embodiment, statistics=pin).statistics[0]
    assert found.state["arm"]["q99"].tolist() == [4, 5, 1]


def checkpoint(**statistics):
    return {"arm": {"statistics": {"state": {"arm": statistics}, "action": {}}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, ""),
        ([1], ""),
        ({"yam": {}}, "only for: yam"),
        ({"arm": {}}, ""),
        (checkpoint(q01=[0, 0, 0]), "no q99 for the state part 'arm'"),
        (checkpoint(q01=[0], q99=[1]), r"shape \[1\]"),
        (checkpoint(q01=[0, 0, np.nan], q99=[1, 1, 1]), "finite"),
        (checkpoint(q01=[[0], [0, 0]]), "differ in length"),
        ({"format": "cotrain.statistics", "version": 2}, "Upgrade cotrain"),
        ({"format": "cotrain.statistics", "version": 1, "datasets": {}}, "no one set"),
    ],
)
def test_a_bad_file_is_named(tmp_path, opened, content, message):
    if content:
        (tmp_path / "pinned.json").write_text(json.dumps(content))
    with pytest.raises(CotrainError, match=f"(?s)pinned.json.*{message}"):
        opened(dataset_of(tmp_path / "data", motion_columns()), statistics={"file": tmp_path / "pinned.json"})


def test_nameless_embodiments_share_only_if_they_are_the_same(tmp_path, small_data):
    nameless = {"state": [{"name": "state", "column": "observation.state"}], "normalize": "min_max"}
    embodiments = [nameless, nameless, nameless | {"prompt": "Another robot {instruction}"}]
    data = small_data(
        *(
            {"path": painted_dataset(tmp_path / str(rows), [rows]), "embodiment": embodiment}
            for rows, embodiment in zip((21, 41, 11), embodiments, strict=True)
        )
    )
    samples = [data.sample(dataset, 0, 10) for dataset in range(3)]
    assert [float(sample["state"][0, 0, 0]) for sample in samples] == [-0.5, -0.5, 1]
    assert samples[0]["embodiment_id"] == samples[1]["embodiment_id"] != samples[2]["embodiment_id"]
