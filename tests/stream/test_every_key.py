"""Change each key of the recipe in turn: the resumed stream is unchanged, or the resume is refused."""

import copy
import json
import re
import shutil
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
import pytest
import tokenizers
import torch

from cotrain import CotrainError, CotrainStream, register_transform
from cotrain.mixture.fingerprint import differences, fingerprint
from cotrain.precompute import precompute_latents, precompute_text
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.section import Section
from cotrain.testing import build_tokenizer, write_dataset
from cotrain.text.tokenizer import load_tokenizer
from tests.painted import FAST, SMALL, painted_dataset, painted_episode
from tests.stores.conftest import PICTURES, WORDS


@dataclass
class Given:
    """A trial value that needs other keys set, both before and after the change."""

    value: object
    others: dict = field(default_factory=dict)


ROBOT = "datasets.embodiment"
EMBODIMENT = {
    "name": "painted",
    "views": [{"name": "front"}],
    "instructions": [{"name": "task_index"}],
    "state": [{"name": "turn", "column": "observation.state", "slice": [0, 3], "rotation": "axis_angle"}],
    "action": [{"name": "turn", "column": "action", "slice": [0, 3], "rotation": "axis_angle"}],
    "steps": [{"step": "rotation", "parts": ["turn"], "to": "rotation_6d"}],
    "normalize": {"default": "q99"},
}
SLOT = {f"{ROBOT}.layout": "custom", f"{ROBOT}.views.slot": {"top": 0, "left": 0, "height": 0.5, "width": 0.5}}
WHERE, IDLE = {"datasets.where": {"length": {"min": 1}}}, {"datasets.skip_idle": {"threshold": 0.3}}
ROWS = {"datasets.where_rows": {"frame_index": {"min": 0}}}
LABELS = {"datasets.annotations": [{"files": "{folder}/low/{episode}.npz"}], "extras": ["score"]}
REGION = {f"{ROBOT}.views.region": {"top": 0, "left": 0, "height": 0.5, "width": 0.5}}
OFFSETS = {"window": {"offsets": {}}}
OWN = {"batching": "by_shape", "datasets.video": {"height": 48, "width": 64}}
FOUND = {f"{ROBOT}.views": {"first": 2}}


register_transform("first")(lambda sample, rng: sample)
register_transform("second")(lambda sample, rng: sample | {"state": -sample["state"]})


def part_trials(kind, other_column):
    own = EMBODIMENT[kind][0]["column"]
    by_alias = {f"{ROBOT}.{kind}": [{"name": "a", "aliases": [{"column": own}, other_column]}], f"{ROBOT}.steps": []}
    posed = {
        f"{ROBOT}.{kind}": [{"name": "a", "aliases": [[{"column": own, "slice": [0, 3]}] * 2]}],
        f"{ROBOT}.steps": [],
    }
    valid = {f"{ROBOT}.{kind}.valid": {"frame_index": {"min": 0}}}
    trials = {
        "name": Given("other", {f"{ROBOT}.steps": []}),
        "column": other_column,
        "slice": [1, 4],
        "aliases.column": Given(other_column, by_alias),
        "aliases.slice": Given([0, 2], by_alias),
        "aliases.column_width": Given(9, by_alias),
        "width": 3,
        "ahead": int(kind == "action"),
        "pose": Given("axis_angle", posed),
        "sparse": True,
        **{f"valid.{key}": Given(5, valid) for key in ("one_of", "none_of", "min", "max")},
        **dict.fromkeys(("valid.contains", "valid.lacks"), Given(None, valid)),  # which only text can meet
        "rotation": "euler_angles_rpy",
        "absolute": Given(False, {"statistics.allow_mismatch": True}),
    }
    return {f"{ROBOT}.{kind}.{key}": value for key, value in trials.items()}


# For each key, a value other than the base recipe's. "{folder}" is where the `folder` fixture keeps its files.
TRIALS = {
    "version": 1,
    "max_state_dim": 16,
    "max_action_dim": 16,
    "state_space": {"turn": 1},
    "action_space": {"turn": 1},
    **{f"window.offsets.{key}": Given([0, 1], OFFSETS) for key in ("frames", "states")},
    **{f"window.offsets.skip_{end}": Given(3, OFFSETS) for end in ("first", "last")},
    "window.offsets.actions": Given([-1, 0], OFFSETS),
    "video.tile": False,
    "batching": "by_shape",
    **{f"datasets.video.{side}": Given(16, OWN) for side in ("height", "width")},
    "datasets.window.blocks": Given(1, {"batching": "by_shape"}),
    "text.lowercase": False,
    "text.strings": True,
    "window.blocks": 1,
    "window.block_steps": 3,
    "window.frame_stride": 2,
    "window.short": "drop",
    "window.rate": 10,
    "window.interpolate": Given(True, {"window.rate": 10, "datasets.resample_deltas": True}),
    "window.min_blocks": 1,
    "window.history": [-1],
    "window.goal": "last",
    **{f"video.jitter.{key}": 0.01 for key in ("brightness", "contrast", "saturation", "hue")},
    "text.default_instruction": "Move.",
    "text.negative_prompt": "blurry",
    "text.length": 400,
    "text.empty_prob": 0.5,
    "text.pad_token": "</s>",
    "transforms.transform": Given("second", {"transforms": [{"transform": "first"}]}),
    "extras": ["timestamp"],
    "fine_tune_from": "{folder}/processor",
    "validation.spread": Given(True, {"validation.fraction": 0.6}),
    "validation.loaders": "entry",
    "datasets.exclude_paths": Given(["moved"], {"datasets.path": "{folder}/[fm][io][rv][se][td]"}),
    "datasets.train_on_splits": ["test"],
    "datasets.trust_video_times": True,
    f"{ROBOT}.normalize.full_reach": True,
    "statistics.allow_mismatch": True,
    "datasets.where.one_of": Given(30, WHERE),
    "datasets.where.none_of": Given(30, WHERE),
    "datasets.where.min": Given(25, WHERE),
    "datasets.where.max": Given(25, WHERE),
    "datasets.where.contains": Given("2", WHERE),
    "datasets.where.lacks": Given("2", WHERE),
    **{f"datasets.where_rows.{key}": Given(5, ROWS) for key in ("one_of", "none_of", "min", "max")},
    **dict.fromkeys(("datasets.where_rows.contains", "datasets.where_rows.lacks"), Given(None, ROWS)),
    "datasets.keep_ranges": {"0": [[0, 5]]},
    "datasets.balance.by": Given("length", {"datasets.balance": {}}),
    "datasets.balance.power": Given(0.1, {"datasets.balance": {}}),
    "datasets.annotations.files": Given("{folder}/high/{episode}.npz", LABELS),
    "datasets.annotations.column": Given("score", LABELS),
    "datasets.tiled": Given(True, {"datasets.path": "{folder}/canvas"}),
    **{f"{ROBOT}.views.region.{key}": Given(0.25, REGION) for key in ("top", "left", "height", "width")},
    f"{ROBOT}.views.region.double_width": Given(True, REGION),
    "datasets.skip_idle.threshold": Given(0.5, IDLE),
    "datasets.skip_idle.steps": Given(5, IDLE),
    "datasets.skip_idle.parts": Given(["turn"], IDLE),
    "datasets.paraphrases": {"pick up the cube": ["lift it"]},
    "datasets.extra_columns": Given({"timestamp": "frame_index"}, {"extras": ["timestamp"]}),
    "datasets.frame_stride": Given(6, {"datasets.resample_deltas": True}),
    "video.height": 24,
    "video.width": 32,
    "video.crop": 0.8,
    "video.augment": False,
    "video.exterior_dropout": 0.5,
    "language_dropout_prob": 0.5,
    "always_use_default_instruction": True,
    "formalize_language": True,
    "lapa_embodiment_id": 1,
    "dream_embodiment_id": 2,
    "size_temperature": 1,
    "tokenizer": "{folder}/tokenizer",
    "batch_size": 4,
    "global_batch_size": 2,
    "batches_per_epoch": 3,
    "passes_per_epoch": 2,
    "seed": 1,
    "num_workers": 1,
    "frame_cache_mb": 0,
    "pin_memory": False,
    "has_real_action_as_column": True,
    "allow_changed_resume": True,
    "validation.fraction": 0.5,
    "validation.max_windows": 1,
    "statistics.share": "dataset",
    "statistics.per_horizon": True,
    "statistics.file": "{folder}/metadata.json",
    "statistics.memory_mb": 64,
    "precomputed.text": "{folder}/text",
    "precomputed.latents": "{folder}/latents",
    "precomputed.text_encoder": Given(WORDS, {"precomputed.text": "{folder}/text"}),
    "precomputed.latents_encoder": Given(PICTURES, {"precomputed.latents": "{folder}/latents"}),
    "on_error.max_skip_fraction": 0.5,
    "on_error.retry_seconds": 1,
    "datasets.path": "{folder}/moved",
    "datasets.name": "renamed",
    "datasets.revision": None,  # only a hub dataset has one, and it counts by its tables, as a path does
    "datasets.stream": False,  # likewise, and the Hub's tests resume a download as a stream
    "shared_cache": "{folder}/shared",
    "datasets.format": "lerobot",
    "datasets.fps": None,  # LeRobot's format takes neither, so they have a test of their own
    "datasets.options": {},
    "datasets.embodiment_id": 5,
    "datasets.instance": "cotrain",
    "datasets.weight": 2,
    "datasets.schedule": {0: 1, 10: 2},
    "datasets.episodes": [0],
    "datasets.exclude_episodes": [0],
    "datasets.validation_episodes": [0],
    "datasets.rate": 10,
    "datasets.resample_deltas": True,
    "datasets.statistics": Given(False, {"statistics.file": "{folder}/metadata.json"}),
    f"{ROBOT}.version": 1,
    f"{ROBOT}.extends": "mecka_hands",
    f"{ROBOT}.name": Given("renamed", {f"{ROBOT}.id": 5}),  # which would also part it from the other's statistics
    f"{ROBOT}.id": 5,
    f"{ROBOT}.layout": "grid",
    f"{ROBOT}.prompt": "A robot {instruction}",
    f"{ROBOT}.instance": "cotrain",
    f"{ROBOT}.views.name": "side",
    f"{ROBOT}.views.aliases": ["side"],
    f"{ROBOT}.views.optional": True,
    f"{ROBOT}.views.label": "head",
    f"{ROBOT}.views.exterior": True,
    f"{ROBOT}.views.resize": "pad",
    f"{ROBOT}.views.flip": "vertical",
    f"{ROBOT}.views.rotate": 180,
    **{f"{ROBOT}.views.slot.{key}": Given(0.25, SLOT) for key in ("top", "left", "height", "width")},
    f"{ROBOT}.views.slot.double_width": Given(True, SLOT),
    f"{ROBOT}.views.first": Given(1, FOUND),
    f"{ROBOT}.views.last": Given(["front"], FOUND),
    f"{ROBOT}.instructions.name": Given("absent", {f"{ROBOT}.instructions.optional": True}),
    f"{ROBOT}.instructions.aliases": ["absent"],
    f"{ROBOT}.instructions.optional": True,
    **part_trials("state", "action"),
    **part_trials("action", "observation.state"),
    f"{ROBOT}.steps.step": Given("snap_gripper", {f"{ROBOT}.steps": [{"step": "relative_action", "parts": ["turn"]}]}),
    f"{ROBOT}.normalize.default": "min_max",
    f"{ROBOT}.normalize.state": {"turn": "none"},
    f"{ROBOT}.normalize.action": {"turn": "none"},
}


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return {annotation}
    return {section for argument in get_args(annotation) for section in sections_in(argument)}


def keys_of(section, prefix=""):
    keys = set()
    for name, declared in section.model_fields.items():
        inner = [keys_of(one, f"{prefix}{name}.") for one in sections_in(declared.annotation)]
        keys |= set().union(*inner) or {prefix + name}
    return keys


def changed(recipe, changes, folder):
    """A dotted key goes through the first item of a list."""
    recipe = copy.deepcopy(recipe)
    for key, value in changes.items():
        *path, last = re.sub(
            r"\.(where_rows|valid)\.", r".\1.frame_index.", key.replace(".where.", ".where.length.")
        ).split(".")
        section = recipe
        for name in path:
            section = section.setdefault(name, {})
            section = section[0] if isinstance(section, list) else section
        section[last] = json.loads(json.dumps(value).replace("{folder}", str(folder)))
    return recipe


def samples(stream, count=4):
    with stream:
        batches = [next(stream) for _ in range(count // stream.batch_size)]
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def write(root, lengths=(20, 30), lapa=0.5):
    episodes = [painted_episode(number, length, cameras=2) for number, length in enumerate(lengths)]
    for episode in episodes:
        episode.columns["lapa_action"] = np.full((len(episode.tasks), 4), lapa)
    return write_dataset(root, episodes, encoding=FAST)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    shutil.copytree(write(folder / "first"), folder / "moved")
    write(folder / "second", lengths=[45])
    painted_dataset(folder / "canvas")
    for name, score in (("low", 0.0), ("high", 1.0)):
        (folder / name).mkdir()
        np.savez(folder / name / "0.npz", score=np.full(20, score))
    build_tokenizer(folder / "tokenizer", ["other words"])
    parts = {"turn": {"q01": [-2] * 6, "q99": [2] * 6}}
    (folder / "metadata.json").write_text(json.dumps({"painted": {"statistics": {"state": parts, "action": parts}}}))
    return folder


@pytest.fixture(scope="module")
def base(folder, tokenizer):
    entries = [
        {"path": str(folder / name), "embodiment": copy.deepcopy(EMBODIMENT), "resample_deltas": name == "second"}
        for name in ("first", "second")
    ]
    recipe = {**SMALL, "video": SMALL["video"] | {"augment": True}, "datasets": entries, "tokenizer": tokenizer}
    CotrainStream(recipe).processor().save(folder / "processor")
    precompute_text(recipe, WORDS, folder / "text")
    precompute_latents(recipe, PICTURES, folder / "latents")
    return recipe


@pytest.fixture(scope="module")
def run_of():
    """The state of a recipe's stream after one batch, and the samples that follow."""
    runs = {}

    def run(recipe):
        if (key := json.dumps(recipe)) not in runs:
            next(stream := CotrainStream(recipe))
            runs[key] = stream.state_dict(), samples(stream)
        return runs[key]

    return run


@pytest.mark.parametrize("key", sorted(keys_of(Mixture) | TRIALS.keys()))
def test_a_changed_key_is_refused_or_changes_nothing(base, folder, run_of, key):
    assert key in TRIALS, f"The recipe has a new key, {key}. Give it a value other than its default in TRIALS."
    assert key in keys_of(Mixture), f"The recipe has no key {key}. Remove it from TRIALS."
    trial = TRIALS[key] if isinstance(TRIALS[key], Given) else Given(TRIALS[key])
    others = trial.others | ({"datasets.resample_deltas": True} if key.endswith(".rate") else {})
    state, expected = run_of(before := changed(base, others, folder))
    stream = CotrainStream(changed(before, {key: trial.value}, folder))
    try:
        stream.load_state_dict(state)
    except CotrainError as error:
        refusal = str(error)
    else:
        found = samples(stream)
        added = {"text_embedding", "text_negative_embedding"} if key == "precomputed.text" else set()
        torch.testing.assert_close({name: found[name] for name in found.keys() - added}, expected, rtol=0, atol=0)
        return
    assert "allow_changed_resume" in refusal


def test_changed_pseudo_actions_are_refused(base, run_of, tmp_path):
    other = changed(base, {"datasets.path": str(write(tmp_path / "first", lapa=0.25))}, tmp_path)
    with pytest.raises(CotrainError, match=r"\n  datasets.0.pseudo-action values: \w+ -> \w+\nUndo"):
        CotrainStream(other).load_state_dict(run_of(base)[0])


def test_a_corrected_fps_under_a_fixed_rate_is_refused(base, run_of, tmp_path):
    root = write(tmp_path / "first")
    recipe = changed(base, {"datasets.path": str(root), "datasets.rate": 10, "datasets.resample_deltas": True}, root)
    state, info = run_of(recipe)[0], root / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fps": 20}))
    with pytest.raises(CotrainError, match=r"datasets.0.rows in a step: [\d.]+ -> 2.0"):
        CotrainStream(recipe).load_state_dict(state)


def test_a_tokenizer_that_has_gained_a_word_is_refused(base, run_of, tmp_path):
    grown = tokenizers.Tokenizer.from_file(f"{base['tokenizer']}/tokenizer.json")
    grown.add_tokens(["the cube"])
    grown.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(CotrainError, match=r"then -> now\):\n  datasets.0.token ids"):
        CotrainStream(base | {"tokenizer": str(tmp_path)}).load_state_dict(run_of(base)[0])


@pytest.mark.parametrize("setting", [{"fps": 15.0}, {"options": {"action": "joints"}}])
def test_a_formats_own_settings_are_in_the_fingerprint(base, setting):
    mixture = CotrainStream(base).mixture
    first, second = mixture.datasets
    other = replace(mixture, datasets=[replace(first, entry=first.entry.with_changes(**setting)), second])
    before, after = (fingerprint(one, load_tokenizer(base["tokenizer"])) for one in (mixture, other))
    assert differences(before, after).startswith(f"\n  datasets.0.{next(iter(setting))}: null -> ")


def test_a_key_at_its_default_is_no_part_of_the_fingerprint(base, run_of):
    """So a key that a later release adds changes no stored one."""
    stored = run_of(base)[0]["fingerprint"]
    assert "window.blocks" in stored
    assert not {"seed", "window.short", "datasets.0.fps", "datasets.0.embodiment.layout"} & stored.keys()
