"""DreamTransform and the collator on bare arrays."""

import copy

import numpy as np
import pytest
import torch

from cotrain import CotrainCollator, CotrainError, DreamTransform
from tests.model_inputs.generated import arrays

ACTION_KEYS = {
    *("action", "action_mask", "lapa_action", "lapa_action_mask", "has_real_action", "has_lapa_action"),
    *("segmentation_target", "segmentation_target_mask"),
}


def stacked(samples):
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def test_the_batch_has_the_documented_keys_shapes_and_types(tokenizer):
    canvas = {"height": 8, "width": 12}
    samples = [
        DreamTransform("oxe_droid", video=canvas)(arrays()),
        DreamTransform("mecka_hands", video=canvas, blocks=2)(arrays(views=1, state=None, action=None)),
    ]
    batch = CotrainCollator(tokenizer)(samples)
    expected = {
        "images": ((2, 8, 12, 3), torch.uint8),
        "state": ((2, 64), torch.float32),
        "state_mask": ((2, 64), torch.bool),
        "embodiment_id": ((), torch.int64),
        "segmentation_target": ((2,), torch.float32),
        "segmentation_target_mask": ((1,), torch.float32),
        "frame_mask": ((2,), torch.bool),
        "view_mask": ((3,), torch.bool),
    }
    for key in ("action", "lapa_action"):
        expected |= {key: ((48, 32), torch.float32), f"{key}_mask": ((48, 32), torch.bool)}
    for key in ("text", "text_attention_mask", "text_negative", "text_attention_mask_negative"):
        expected[key] = ((512,), torch.int64)
    for key in ("has_real_action", "has_lapa_action", "is_cotrain_instance", "is_lapa_instance", "is_dream_instance"):
        expected[key] = ((), torch.bool)
    assert {key: (value.shape[1:], value.dtype) for key, value in batch.items()} == expected
    assert batch["view_mask"].tolist() == [[True] * 3, [True, False, False]]
    assert batch["has_real_action"].tolist() == [True, False]
    column = CotrainCollator(tokenizer, has_real_action_as_column=True)(samples)["has_real_action"]
    assert column.tolist() == [[True], [False]]


def test_a_batch_equals_its_samples(tokenizer):
    rng = np.random.default_rng(0)
    samples = [
        arrays(text, seed=seed, lapa_action=rng.uniform(-1, 1, 1536), dream_actions=rng.normal(size=(48, 5)))
        for seed, text in enumerate(["plain", "<LAPA>one", "<DREAM>two"])
    ]
    alone, together = (DreamTransform("yam", video={"height": 8, "width": 12}) for _ in range(2))
    collator = CotrainCollator(tokenizer)
    batch = collator(together(stacked(samples)))
    torch.testing.assert_close(batch, collator([alone(sample) for sample in samples]), rtol=0, atol=0)
    assert batch["embodiment_id"].tolist() == [32, 27, 31]


def test_a_batch_without_actions_may_mix_latent_and_video_only_samples():
    samples = [arrays(text, state=None, action=None, lapa_action=np.full(1536, 0.5)) for text in ("go", "<LAPA>go")]
    batch = DreamTransform("yam")(stacked(samples))
    assert batch["action"].shape == (2, 48, 32)
    assert batch["action_mask"].mean(axis=(1, 2)).tolist() == [0, 1]


def test_one_instruction_serves_a_whole_batch():
    batch = DreamTransform({"prompt": "{instruction}"})(stacked([arrays(None)] * 2) | {"task": "Go"})
    assert batch["text"] == ["go", "go"]


def test_inference_has_no_action_keys_and_no_draws():
    transform = DreamTransform("yam", training=False, video={"height": 8, "width": 12})
    assert transform(arrays()).keys() == DreamTransform("yam")(arrays()).keys() - ACTION_KEYS
    np.testing.assert_equal(transform(arrays()), transform(arrays(), np.random.default_rng(5)))


def test_inputs_are_never_modified_or_shared():
    given = arrays("<LAPA>go", views=1, lapa_action=np.full(1536, 0.5, np.float32), annotation={"other": ["<LAPA>a"]})
    before = copy.deepcopy(given)
    for value in DreamTransform("libero_sim")(given).values():
        if isinstance(value, np.ndarray):
            value[...] = 1
    np.testing.assert_equal(given, before)


def test_torch_and_channel_first_floats_give_the_same():
    given = arrays()
    other = {key: torch.tensor(given[key], requires_grad=True) for key in ("state", "action")}
    other["video"] = torch.from_numpy(given["video"]).movedim(-1, -3) / 255
    np.testing.assert_equal(DreamTransform("yam")(given | other), DreamTransform("yam")(given))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video": None}, "needs `video`"),
        ({"video": np.zeros((2, 4, 6, 3), np.uint8)}, "not RGB pictures"),
        ({"video": np.full((1, 1, 4, 6, 3), 200.0)}, r"floats in \[0, 1\]"),
        ({"views": 5}, "5 views"),
        ({"state": np.zeros((2, 65))}, "max_state_dim is 64"),
        ({"action": np.zeros((48, 33))}, "max_action_dim is 32"),
        ({"action": np.zeros((47, 3))}, "a multiple of 24"),
        ({"state": np.full((1, 3), np.nan)}, "state: holds NaN"),
        ({"state": np.full((1, 3), 1e300)}, "float32"),
        ({"state": [[1, 2], [3]]}, "rows of one length"),
        ({"video": np.zeros((3, 1, 1, 4, 6, 3), np.uint8)}, "a batch of 3"),
    ],
)
def test_bad_arrays(changes, message):
    with pytest.raises(CotrainError, match=message):
        DreamTransform("yam")(arrays(**changes))


def test_bad_samples_for_the_collator(tokenizer):
    sample = DreamTransform("yam")(arrays())
    for samples, message in [
        ([], "no samples"),
        ([{"state": np.zeros(3)}], "remove_unused_columns=False"),
        ([sample, DreamTransform("yam", training=False)(arrays())], "only some samples have action"),
        ([sample, DreamTransform("yam")(arrays(frames=3))], "comes in the shapes"),
        ([sample | {"note": "text"}], "'note' is not numbers"),
    ]:
        with pytest.raises(CotrainError, match=message):
            CotrainCollator(tokenizer)(samples)
    with pytest.raises(CotrainError, match="trim_padding"):
        CotrainCollator(tokenizer, trim_padding=True)([sample])  # two frames cannot be cut into two blocks
