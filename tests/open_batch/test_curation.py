"""`where`, `skip_idle`, paraphrases, and exclusions from a glob."""

import json
from collections import Counter

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.cli.main import main
from cotrain.testing import write_dataset
from cotrain.text.tokenizer import load_tokenizer
from tests.open_batch.conftest import one_pass, windows_of
from tests.painted import FAST, RAW, painted_episode, read_paint

TASKS = ["Pick up the CUP", "open the drawer", "pick up the bowl", "wait"]
FIELDS = [
    {"success": True, "lab": "north", "score": 0.9},
    {"success": False, "lab": "south", "score": 0.2},
    {"success": True, "lab": "south", "score": 0.5},
    {"lab": "__import__('os')"},
]


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    """Episode 3 stands still in rows 0 to 15."""
    episodes = [painted_episode(number, 15 + 5 * number, task=task) for number, task in enumerate(TASKS)]
    for values in episodes[3].columns.values():
        values[:15] = values[15]
    root = write_dataset(tmp_path_factory.mktemp("curated"), episodes, fps=30, encoding=FAST)
    listed = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
    lines = [json.dumps(record | fields) for record, fields in zip(listed, FIELDS, strict=True)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    return {"path": root, "embodiment": RAW, "name": "kitchen"}


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"success": True}, {0, 2}),
        ({"success": {"none_of": False}}, {0, 2, 3}),
        ({"lab": ["North", "east"]}, {0}),
        ({"lab": "__import__('os')"}, {3}),
        ({"score": {"min": 0.5}}, {0, 2}),
        ({"length": {"min": 20, "max": 25}}, {2}),
        ({"length": {"min": 20, "max": 25}, "success": [True, False]}, {1, 2}),
        ({"task": {"contains": "pick up", "lacks": ["cup"]}}, {2}),
        ({"task": "wait"}, {3}),
        ({"success": True, "lab": "south"}, {2}),
    ],
)
def test_where_keeps_the_episodes_that_meet_it(entry, stream_with, where, kept):
    stream = stream_with(entry | {"where": where}, batch_size=10)
    samples = one_pass(stream)
    assert {int(read_paint(sample["images"])[0, 1]) for sample in samples} == kept
    state = stream.state_dict()["processors"]["kitchen"]["statistics"]["state"]["state"]
    assert (state["min"][1], state["max"][1]) == (min(kept), max(kept))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"sucess": True}, "Did you mean 'success'"),
        ({"lab": {"min": 1}}, "`one_of` or `contains`"),
        ({"length": {"min": 99}}, "`where.length` removes 4 of 4 episodes"),
        ({"length": {"above": 9}}, "unknown key 'above'"),
    ],
)
def test_a_wrong_where_is_refused(entry, stream_with, where, message):
    with pytest.raises(CotrainError, match=message):
        stream_with(entry | {"where": where})


@pytest.mark.parametrize(("rate", "first"), [(30, 10), (15, 4)])
def test_skip_idle_bars_the_starts_whose_first_block_stands_still(entry, stream_with, rate, first):
    settings = {"window": {"rate": rate, "blocks": 1}, "batch_size": 5}
    every, moving = (windows_of(one_pass(stream_with(entry | {"skip_idle": on}, **settings))) for on in (False, True))
    assert every - moving == {(3, start) for start in range(first)}
    assert moving < every


def test_check_and_the_overview_say_what_each_key_removed(entry, small_recipe, stream_with, tmp_path, capsys):
    for name, content in (("a", "[1]"), ("b", "datasets: {kitchen: [2]}"), ("c", "datasets: {garden: [0]}")):
        (tmp_path / f"bad_{name}.yaml").write_text(content)
    keys = {"exclude_episodes": str(tmp_path / "bad_*.yaml"), "where": {"task": {"lacks": "cup"}}, "skip_idle": True}
    before = {path: path.stat().st_mtime_ns for path in entry["path"].rglob("*")}
    (tmp_path / "mix.yaml").write_text(json.dumps(small_recipe(entry | keys)))
    with pytest.raises(SystemExit):
        main(["check", str(tmp_path / "mix.yaml")])
    for text in (repr(stream_with(entry | keys)), capsys.readouterr().out):
        assert "kitchen: `exclude_episodes` removes 2 of 4 episodes." in text
        assert "kitchen: `where.task` removes 1 of 2 episodes." in text
        assert "kitchen: `skip_idle` removes 10 of 18 windows." in text
    assert {path: path.stat().st_mtime_ns for path in entry["path"].rglob("*")} == before
    with pytest.raises(CotrainError, match="matches no file"):
        stream_with(entry | {"exclude_episodes": str(tmp_path / "worse_*.yaml")})


def test_training_draws_among_paraphrases_and_validation_keeps_the_original(entry, stream_with, tmp_path, tokenizer):
    (file := tmp_path / "words.json").write_text(json.dumps({"pick up the cup.": ["lift the mug", "take it"]}))
    keys = entry | {
        "episodes": [0, 1],
        "where": {"success": [True, False]},
        "embodiment": RAW | {"prompt": "{instruction}"},
    }
    stream, plain = (
        stream_with(keys | more, batch_size=210, video={"augment": True}) for more in ({"paraphrases": file}, {})
    )
    batch, ids = next(stream), load_tokenizer(tokenizer).encode
    wordings = {tuple(ids(text)[0]): text for text in ("pick up the cup", "lift the mug", "take it", "open the drawer")}
    seen = Counter(
        zip(batch["episode_index"].tolist(), (wordings[tuple(row)] for row in batch["text"].tolist()), strict=True)
    )
    assert seen[1, "open the drawer"] == 120
    assert all(15 < seen[0, text] < 45 for text in ("pick up the cup", "lift the mug", "take it"))
    assert batch["images"].equal(next(plain)["images"])
    assert np.array_equal(stream.sample()["text"][0], ids("pick up the cup")[0])

    file.write_text(json.dumps({"pick up the cup.": ["lift the mug"]}))
    with pytest.raises(CotrainError, match="paraphrases"):
        stream_with(keys | {"paraphrases": file}, video={"augment": True}).load_state_dict(stream.state_dict())


def test_exclude_paths_leaves_datasets_out_of_a_glob(entry, stream_with, tmp_path):
    for name in ("lab1", "lab2", "lab2_old", "test"):
        (tmp_path / name).symlink_to(entry["path"])
    stream = stream_with({"path": tmp_path / "*", "exclude_paths": ["*_old", "test"]})
    assert stream.dataset_names == ["lab1", "lab2"]
    assert "`exclude_paths` removes 2 of 4 matches" in repr(stream)
    with pytest.raises(CotrainError, match="'tset', which is none of its matches"):
        stream_with({"path": tmp_path / "*", "exclude_paths": ["tset"]})
