"""Against the outputs of DreamZero's own code."""

import numpy as np
import pytest
from PIL import Image

from cotrain import CotrainCollator, CotrainDataModule, DreamTransform
from cotrain.recipe.loading import load_embodiment
from cotrain.text.prompts import DEFAULT_INSTRUCTION, NEGATIVE_PROMPT
from tests.model_inputs.generated import first

CASES = [
    *("droid", "agibot", "yam", "xdof_two_views", "gr1_single_view", "libero", "human_video_only"),
    *("no_instruction", "unknown_characters", "lapa", "dream", "segmentation"),
]


def transformed(shared, case):
    """Ours, and DreamZero's."""
    stored = dict(np.load(shared / f"reference/transform/{case['name']}.npz"))
    given = {key[3:]: value for key, value in stored.items() if key.startswith("in.")}
    transform = DreamTransform(case["embodiment"], formalize_language=case["formalize_language"])
    expected = {key[4:]: value for key, value in stored.items() if key.startswith("out.")}
    return transform(given | {"annotation.task": case["instruction"]}), expected


@pytest.mark.parametrize("name", CASES)
def test_transform_matches(shared, cases, prompts, name):
    assert sorted(cases) == sorted(CASES)
    case = cases[name]
    sample, expected = transformed(shared, case)
    if name == "human_video_only":
        expected["has_real_action"] = np.array(False)  # we differ: there is no action
    for key, value in expected.items():
        assert (sample[key].shape, sample[key].dtype) == (value.shape, "f4" if value.dtype.kind == "f" else value.dtype)
        np.testing.assert_array_equal(sample[key], value, err_msg=key)
    if case["prompt"]:
        assert sample["text"] == case["prompt"]
    else:  # we differ: the prompt is that of the sample's own embodiment
        template = prompts["templates"][case["embodiment"].removesuffix("_segmentation")]
        assert sample["text"] == template.format(instruction=case["instruction"].split(">")[-1])


@pytest.mark.parametrize("which", ["t5_small", "umt5"])
def test_token_ids_match(shared, cases, request, which):
    worded = [case for case in cases.values() if case["prompt"]]
    collator = CotrainCollator(request.getfixturevalue(which))
    assert len(worded) == 9
    for case in worded:
        batch, ids = first(collator([transformed(shared, case)[0]])), case[f"{which}_ids"]
        assert batch["text"].tolist() == ids + [0] * (512 - len(ids))
        assert batch["text_attention_mask"].tolist() == [1] * len(ids) + [0] * (512 - len(ids))


def test_prompts_are_those_of_released_checkpoints(prompts):
    assert {name: load_embodiment(name).prompt for name in prompts["templates"]} == prompts["templates"]
    assert (prompts["negative"], prompts["default_instruction"]) == (NEGATIVE_PROMPT, DEFAULT_INSTRUCTION)


@pytest.fixture(scope="module")
def droid(shared, tokenizer):
    entry = {"path": shared / "datasets/droid_mini", "embodiment": "oxe_droid"}
    return CotrainDataModule(datasets=[entry], tokenizer=tokenizer)


@pytest.mark.parametrize(("episode", "start"), [(0, 12), (2, 242), (3, 0), (5, 72)])
def test_droid_samples_match(shared, droid, tokenizer, episode, start):
    stem = f"{shared}/reference/droid_mini/episode{episode}_start{start}"
    expected, sample = np.load(f"{stem}.npz"), first(droid.sample(0, episode, start))
    for key in ("state", "action"):
        np.testing.assert_allclose(sample[key], expected[key], rtol=0, atol=1e-4)
    for key in ("state_mask", "action_mask", "frame_index"):
        np.testing.assert_array_equal(sample[key], expected[key])
    for frame in (0, 32):
        picture = np.asarray(Image.open(f"{stem}_frame{frame}.png"), int)
        assert np.abs(sample["images"][frame] - picture).mean() < 1.5
    assert sample["text"].tolist() == CotrainCollator(tokenizer).tokenizer.encode(str(expected["prompt"]))[0].tolist()
