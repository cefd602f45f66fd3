import json
from dataclasses import replace

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from cotrain.testing import write_dataset
from tests.model_inputs.generated import arm, dataset_of
from tests.painted import FAST, RAW, painted_dataset, painted_episode

FRONT = "observation.images.front"


def video_of(root, episode):
    return root / f"videos/chunk-000/{FRONT}/episode_{episode:06d}.mp4"


def table_of(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def found(run):
    """Each kind of finding, with its episodes."""
    episodes = {}
    for finding in run.json["findings"]:
        assert finding["place"] and finding["message"] and finding["mend"]
        episodes.setdefault((finding["severity"], finding["code"]), set()).update(finding["episodes"])
    return episodes


def move_index_to_front(path):
    """Such a file still opens when its end is lost."""
    moved = path.with_suffix(".moved.mp4")
    with av.open(str(path)) as source, av.open(str(moved), "w", options={"movflags": "faststart"}) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.dts is not None:
                packet.stream = stream
                target.mux(packet)
    moved.replace(path)


@pytest.fixture
def troubled(tmp_path):
    """Episode 0 is sound, and each other one has a fault of its own."""
    episodes = [painted_episode(number, 40) for number in range(13)]
    episodes[4].columns["action"][17, 2] = np.nan
    episodes[5].videos[FRONT][:] = 0
    episodes[6].videos[FRONT][5:] = episodes[6].videos[FRONT][5]
    episodes[7].videos[FRONT] = episodes[7].videos[FRONT][:-1]
    episodes[8].videos[FRONT] = episodes[8].videos[FRONT][:25]
    episodes[9] = replace(episodes[9], tasks=["not provided"] * 40)
    episodes[10] = replace(episodes[10], tasks=["wave " * 600] * 40)
    episodes[11] = painted_episode(11, 9)
    for episode in episodes:
        episode.columns["observation.state"][:, 3] = 0.25
    root = write_dataset(tmp_path / "troubled", episodes, encoding=FAST)
    video_of(root, 1).unlink()
    video_of(root, 2).write_bytes(video_of(root, 2).read_bytes()[:900])
    table_of(root, 3).write_bytes(b"")
    table = pq.read_table(table_of(root, 12))
    slow = table.set_column(table.column_names.index("timestamp"), "timestamp", pa.array(np.arange(40) / 12))
    pq.write_table(slow, table_of(root, 12))
    (root / "meta/stats.json").write_text(json.dumps({"action": {"q01": [10, 0, -1, -1], "q99": [20, 12, 1, 1]}}))
    return root


def test_a_sound_dataset_has_no_findings(cotrain, tmp_path, recipe_file):
    run = cotrain("check", recipe_file(painted_dataset(tmp_path / "data", [200, 150])), "--deep", "--json")
    assert (run.code, run.json["findings"], run.err) == (0, [], "")
    assert 0 < run.json["datasets"]["data"]["clamped_share"] < 0.03


def test_every_finding_comes_in_one_run(cotrain, troubled, recipe_file):
    run = cotrain("check", recipe_file(troubled), "--json")
    assert run.code == 1
    assert found(run) == {
        ("error", "bad_video"): {1, 2, 8},
        ("error", "bad_table"): {3},
        ("error", "not_finite"): {4},
        ("warning", "black_camera"): {5},
        ("warning", "frozen_camera"): {6},
        ("warning", "video_length"): {7},
        ("warning", "placeholder_instructions"): {9},
        ("warning", "cut_prompts"): {10},
        ("warning", "short_episodes"): {11},
        ("warning", "clock_drift"): {12},
        ("warning", "constant_dimensions"): set(),
        ("warning", "stored_quantiles"): set(),
    }


def test_the_bad_episodes_can_be_excluded(cotrain, troubled, recipe_file, tmp_path, small_data):
    bad = tmp_path / "bad.yaml"
    assert "5 error(s)" in cotrain("check", recipe_file(troubled), "--bad-episodes", bad).out
    entry = {"path": troubled, "exclude_episodes": bad}
    for _ in range(2):  # writing the list again must not forget the episodes that it kept out of sight
        assert cotrain("check", recipe_file(entry), "--deep", "--bad-episodes", bad).code == 0
    data = small_data(entry, on_error={"max_skip_fraction": 0})
    assert set(data.sample_at(range(200))["episode_index"].tolist()) == {0, 5, 6, 7, 9, 10, 11, 12}


def test_a_cut_file_that_still_opens_is_found_among_many(cotrain, tmp_path, recipe_file):
    root = painted_dataset(tmp_path / "data", lengths=[14] * 130)
    move_index_to_front(path := video_of(root, 1))
    path.write_bytes(path.read_bytes()[:-60])
    assert found(cotrain("check", recipe_file(root), "--json"))["error", "bad_video"] == {1}


def test_deep_finds_a_corrupt_frame_that_quick_passes_over(cotrain, tmp_path, recipe_file):
    root = painted_dataset(tmp_path / "data", lengths=[240, 20])
    with av.open(str(path := video_of(root, 0))) as container:
        packet = next(one for one in container.demux(video=0) if one.is_keyframe and one.pts >= 18 * 1024)
        assert packet.pts < 30 * 1024
        start, size = packet.pos, packet.size
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * size + content[start + size :])
    assert cotrain("check", recipe_file(root)).code == 0
    assert found(cotrain("check", recipe_file(root), "--deep", "--json")) == {("error", "bad_video"): {0}}


def test_a_dataset_that_does_not_open_hides_no_other(cotrain, troubled, tmp_path, recipe_file):
    run = cotrain("check", recipe_file(tmp_path / "nowhere", tmp_path / "none*", troubled), "--json")
    assert [finding["code"] for finding in run.json["findings"]].count("set_up") == 2
    assert found(run)["error", "not_finite"] == {4}


def test_colliding_ids_and_much_clamping(cotrain, tmp_path, recipe_file):
    short, long = painted_dataset(tmp_path / "short", lengths=[14]), painted_dataset(tmp_path / "long")
    cotrain("stats", short, "-o", pinned := tmp_path / "statistics.json")
    entries = [{"path": long, "statistics": pinned, "embodiment_id": 5}, {"path": short, "embodiment": RAW | {"id": 5}}]
    assert ("error", "statistics") in found(cotrain("check", recipe_file(*entries), "--json"))
    run = cotrain("check", recipe_file(*entries), "statistics.allow_mismatch=true", "--json")
    assert run.code == 0
    assert {("warning", code) for code in ("colliding_ids", "clamped", "action_range")} <= found(run).keys()


def test_bad_latent_actions_are_errors(cotrain, tmp_path, recipe_file):
    episodes = [
        painted_episode(number, 20, task=task) for number, task in enumerate(["<LAPA>a", "<LAPA>b", "<DREAM>c"])
    ]
    for episode, value in zip(episodes, [0.5, 1.5, 0.5], strict=True):
        episode.columns["lapa_action"] = np.full((20, 4), value)
    run = cotrain("check", recipe_file(write_dataset(tmp_path / "data", episodes, encoding=FAST)), "--json")
    assert found(run)["error", "latent_action"] == {1, 2}


def test_a_missing_tokenizer_is_a_warning(cotrain, tmp_path, recipe_file):
    run = cotrain("check", recipe_file(painted_dataset(tmp_path / "data")), "tokenizer=./missing", "--json")
    assert (run.code, found(run)) == (0, {("warning", "tokenizer"): set()})


@pytest.mark.parametrize(("bad_rows", "code"), [(slice(20, 40), "latent_action"), (slice(0, 20), None)])
def test_a_latent_column_is_judged_in_the_spans_that_use_it(cotrain, tmp_path, recipe_file, bad_rows, code):
    episode = replace(painted_episode(0, 40), tasks=["walk"] * 20 + ["<LAPA>run"] * 20)
    episode.columns["lapa_action"] = np.zeros((40, 4))
    episode.columns["lapa_action"][bad_rows] = 3
    run = cotrain("check", recipe_file(write_dataset(tmp_path / "data", [episode], encoding=FAST)), "--json")
    assert [name for severity, name in found(run) if severity == "error"] == ([code] if code else [])


def test_an_optional_view_is_an_error_where_training_cannot_do_without_it(cotrain, tmp_path, recipe_file):
    root = painted_dataset(tmp_path / "data", lengths=[20] * 4, cameras=2)
    video_of(root, 1).unlink()
    video_of(root, 2).write_text("version https://git-lfs.github.com/spec/v1")
    for path in root.rglob("episode_000003.mp4"):
        path.unlink()
    views = [{"name": name, "optional": True} for name in ("front", "side")]
    findings = found(cotrain("check", recipe_file({"path": root, "embodiment": RAW | {"views": views}}), "--json"))
    assert findings["error", "bad_video"] == {2, 3}
    assert 1 in findings["warning", "bad_video"]


def test_a_bare_list_stays_with_the_dataset_that_uses_it(cotrain, tmp_path, recipe_file):
    (bad := tmp_path / "bad.yaml").write_text("[0, 1]")
    one, other = (painted_dataset(tmp_path / name) for name in ("one", "other"))
    assert "without saying of which" in cotrain("check", recipe_file(one, other), "--bad-episodes", bad).err
    cotrain("check", recipe_file({"path": one, "exclude_episodes": bad}, other, "missing"), "--bad-episodes", bad)
    assert yaml.safe_load(bad.read_text())["datasets"] == {"one": [0, 1], "other": [], "missing": []}


def test_a_bad_validation_episode_can_be_excluded(cotrain, tmp_path, recipe_file):
    video_of(root := painted_dataset(tmp_path / "data"), 1).unlink()
    entry, bad = {"path": root, "validation_episodes": [1, 2]}, tmp_path / "bad.yaml"
    assert cotrain("check", recipe_file(entry), "--bad-episodes", bad).code == 1
    assert cotrain("check", recipe_file(entry | {"exclude_episodes": bad})).code == 0


def test_datasets_with_one_folder_name_keep_their_own_lists(cotrain, tmp_path, recipe_file):
    (bad := tmp_path / "bad.yaml").write_text("datasets: {data: [1]}")
    roots = [painted_dataset(tmp_path / parent / "data") for parent in "ab"]
    cotrain("check", recipe_file(*roots), "--bad-episodes", bad)
    assert yaml.safe_load(bad.read_text())["datasets"] == {"data": [1], "data-2": []}


def waves(root, scale=1.0, offset=0.0, names=None, rare=0.0):
    """Four joints. With `rare`, the last moves in one row only."""
    values = scale * np.sin(np.arange(150)[:, None] / 9 + np.arange(4)) + offset
    if rare:
        values[:, 3] = rare * (np.arange(150) == 30)
    root = dataset_of(root, {"observation.state": values, "action": values}, size=(8, 8))
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["action"]["names"] = names
    (root / "meta/info.json").write_text(json.dumps(info))
    return {"path": root, "embodiment": arm()}


def messages(run):
    return {finding["code"]: finding["message"] for finding in run.json["findings"]}


LEFT_FIRST = ["left_a", "left_b", "right_a", "right_b"]


@pytest.mark.parametrize(
    ("one", "other", "code", "words"),
    [
        ({}, {"scale": 57.3}, "pooled_units", "to 1 in one, and -57.2 to 57.3 in other"),
        ({}, {"scale": [1, 1, 1, 100]}, "pooled_units", "The dimensions: arm[3]."),
        ({"names": LEFT_FIRST}, {"names": LEFT_FIRST[2:] + LEFT_FIRST[:2]}, "pooled_names", "in another order"),
        ({"offset": [2, 2, -2, -2]}, {"offset": [-2, -2, 2, 2]}, "pooled_order", "two halves swapped"),
        (
            {},
            {"names": [f"{name}.vel" for name in "abcd"]},
            "pooled_quantities",
            "in one; deltas or velocities in other",
        ),
        ({"offset": 2}, {"scale": 0.05, "offset": 2, "names": LEFT_FIRST}, None, ""),  # it merely moves less
    ],
)
def test_pooled_datasets_that_mean_other_things(cotrain, tmp_path, recipe_file, one, other, code, words):
    recipe = recipe_file(waves(tmp_path / "one", **one), waves(tmp_path / "other", **other))
    pooled = {key: text for key, text in messages(cotrain("check", recipe, "--json")).items() if "pooled" in key}
    assert list(pooled) == ([code] if code else [])
    at_set_up = cotrain("stats", recipe).err
    assert (words in pooled[code] and "statistics.allow_mismatch" in at_set_up) if code else not at_set_up
    assert not cotrain("stats", recipe, "statistics.share=dataset").err
    if code:  # pinning one set for both pools them no less
        allowed = ("statistics.file=both.json", "statistics.allow_mismatch=true")
        cotrain("stats", recipe, "statistics.allow_mismatch=true", "-o", "both.json")
        assert code in messages(cotrain("check", recipe, *allowed, "--json"))
        assert "pool" in cotrain("stats", recipe, *allowed).err


def test_the_data_is_judged_and_not_the_pinned_numbers(cotrain, tmp_path, recipe_file):
    still, moving = waves(tmp_path / "still", scale=[1, 1, 1, 0], offset=[0, 0, 0, 3]), waves(tmp_path / "moving")
    for entry in (still, moving):
        cotrain("stats", recipe_file(entry), "-o", f"{entry['path']}.json")

    def codes(entry, pinned):
        statistics = {"file": tmp_path / pinned, "allow_mismatch": True}
        return messages(cotrain("check", recipe_file(entry, statistics=statistics), "--json")).keys()

    assert codes(still, "still.json") == {"constant_dimensions"}  # at 3, which is clamped: no action_range
    assert codes(still, "moving.json") == {"constant_dimensions"}
    assert codes(moving, "still.json") == {"constant_in_statistics"}
    assert codes(waves(tmp_path / "small", scale=1 / 57.3), "moving.json") == {"squeezed", "pinned_statistics"}


def test_a_dimension_that_moves_rarely_is_named(cotrain, tmp_path, recipe_file):
    run = cotrain("check", recipe_file(waves(tmp_path / "data", rare=0.03, names=list("abcd"))), "--json")
    assert messages(run).keys() == {"rare_values"}
    assert "arm[3] d." in messages(run)["rare_values"]
