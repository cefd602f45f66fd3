import json

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import T5EncoderModel, UMT5Config, UMT5EncoderModel

from cotrain import CotrainDataset, CotrainError, CotrainStream, register_transform
from cotrain.precompute import precompute_text
from cotrain.testing import build_tokenizer
from cotrain.text.tokenizer import load_tokenizer
from tests.stores.conftest import WORDS, entries_of

VARIED = {"language_dropout_prob": 0.2, "text": {"empty_prob": 0.2}, "batch_size": 8, "video": {"augment": True}}


def umt5(folder, seed=0, vocab_size=2048):
    torch.manual_seed(seed)
    config = UMT5Config(vocab_size=vocab_size, d_model=16, d_kv=4, d_ff=32, num_layers=2, num_heads=2)
    (model := UMT5EncoderModel(config).eval()).save_pretrained(folder)
    return model


def assert_equals_live(model, batch):
    for key, mask in (("text", "text_attention_mask"), ("text_negative", "text_attention_mask_negative")):
        with torch.no_grad():
            live = model(input_ids=batch[key], attention_mask=batch[mask]).last_hidden_state * batch[mask][..., None]
        assert batch[f"{key}_embedding"].dtype == torch.bfloat16
        assert not batch[f"{key}_embedding"][batch[mask] == 0].any()
        # Half a unit in bfloat16's last place, and float32's noise.
        torch.testing.assert_close(batch[f"{key}_embedding"].float(), live, rtol=2**-8, atol=1e-5)


@pytest.fixture
def recipe(arm, small_recipe, tmp_path):
    entry = arm | {"paraphrases": {"reach": ["stretch out", "go there"]}}
    return small_recipe(entry, precomputed={"text": str(tmp_path / "store")}, **VARIED)


def test_embeddings_equal_a_live_umt5s_and_the_stream_is_unchanged(recipe, tmp_path):
    model = umt5(tmp_path / "pipeline" / "text_encoder")
    summary = precompute_text(recipe, tmp_path / "pipeline", batch_size=3)
    assert summary.entries == 3 + 2 + 3  # instructions, paraphrases, and the default, empty and negative prompts
    stored = entries_of(tmp_path / "store", "text").values()
    assert sum(one["embedding"].nbytes for one in stored) == summary.new_bytes

    stream, live = CotrainStream(recipe), CotrainStream(recipe | {"precomputed": {}})
    prompts = set()
    for _ in range(8):
        batch, expected = next(stream), next(live)
        assert batch.keys() - expected.keys() == {"text_embedding", "text_negative_embedding"}
        torch.testing.assert_close({key: batch[key] for key in expected}, expected, rtol=0, atol=0)
        prompts |= set(map(tuple, batch["text"].tolist()))
    assert len(prompts) == summary.entries - 1
    dataset = CotrainDataset(recipe)
    for one in (batch, stream.sample(), next(iter(stream.validation_loaders()[0])), dataset.collator()([dataset[0]])):
        assert_equals_live(model, one)

    stream.load_state_dict(live.state_dict())  # a run may take the store up, and give it up
    live.load_state_dict(stream.state_dict())


def test_embeddings_equal_t5_smalls(recipe):
    try:
        model = T5EncoderModel.from_pretrained(name := "google-t5/t5-small")
    except OSError:
        pytest.skip("needs the hub")
    recipe |= {"tokenizer": name, "batch_size": 3, "text": {"length": 128}}
    precompute_text(recipe, name)
    assert_equals_live(
        model, next(CotrainStream(recipe | {"precomputed": recipe["precomputed"] | {"text_encoder": name}}))
    )


def test_only_new_prompts_are_added(recipe, seen):
    precompute_text(recipe, WORDS)
    recipe["datasets"][0]["paraphrases"]["reach"].append("extend")
    with pytest.raises(CotrainError, match=r"stale: it lacks 1 prompt\(s\) of arm, such as .*robot extend.*adds only"):
        CotrainStream(recipe)
    seen.clear()
    assert precompute_text(recipe).new_entries == 1
    assert seen == [1, 1]  # the trial of the encoder, and the new prompt
    CotrainStream(recipe)


def test_a_stale_store_names_what_differs(recipe, tmp_path):
    umt5(tmp_path / "one"), umt5(tmp_path / "other", seed=1)
    precompute_text(recipe, tmp_path / "one")
    state = CotrainStream(recipe).state_dict()
    grown = tokenizers.Tokenizer.from_file(f"{recipe['tokenizer']}/tokenizer.json")
    grown.add_tokens(["cube"])
    grown.save(str(tmp_path / "tokenizer.json"))
    changes = {
        r"another tokenizer \(then": {"tokenizer": tmp_path},
        "another tokenizer": {"tokenizer": str(build_tokenizer(tmp_path / "words", ["other words"]))},
        r"text.length: 512 -> 400": {"text": {"length": 400}},
        r"another encoder.*\n.*one .* -> .*other": {"precomputed": {"text_encoder": str(tmp_path / "other")}},
        r"another encoder.*\n.* -> google/umt5-xxl": {"precomputed": {"text_encoder": "google/umt5-xxl"}},
        r"prompt\(s\) of arm, such as 'blurry'": {"text": {"negative_prompt": "blurry"}},
    }
    for message, change in changes.items():
        with pytest.raises(CotrainError, match=message):
            CotrainStream(recipe, **change)
    with pytest.raises(CotrainError, match="another encoder"):
        precompute_text(recipe, tmp_path / "other")

    precompute_text(recipe, tmp_path / "other", tmp_path / "second")
    with pytest.raises(CotrainError, match=r"another stream.*\n  precomputed.text_encoder"):
        CotrainStream(recipe, precomputed={"text": tmp_path / "second"}).load_state_dict(state)

    (tmp_path / "one").rename(tmp_path / "moved")
    CotrainStream(recipe, precomputed={"text_encoder": tmp_path / "moved"})
    umt5(tmp_path / "one", seed=2)
    with pytest.raises(CotrainError, match="another encoder"):
        CotrainStream(recipe)


def test_a_tokenizer_that_is_not_the_encoders_is_refused(recipe, tmp_path):
    umt5(tmp_path / "few", vocab_size=8)
    with pytest.raises(CotrainError, match=r"knows 8 tokens.*its own tokenizer"):
        precompute_text(recipe, tmp_path / "few")
    build_tokenizer(tmp_path / "few", ["other words"])
    with pytest.raises(CotrainError, match="other ids than the encoder's own"):
        precompute_text(recipe, tmp_path / "few")


def test_an_encoder_that_lacks_weights_is_refused(recipe, tmp_path):
    umt5(tmp_path / "cut")
    weights = load_file(file := tmp_path / "cut/model.safetensors")
    save_file({key: one.clone() for key, one in weights.items() if "block.0." not in key}, file, {"format": "pt"})
    with pytest.raises(CotrainError, match=r"lack the weights encoder\.block\.0"):
        precompute_text(recipe, tmp_path / "cut")


def test_a_tokenizer_that_was_saved_again_is_the_same(recipe, tmp_path):
    precompute_text(recipe, WORDS)
    definition = json.loads(load_tokenizer(recipe["tokenizer"]).definition)
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition, sort_keys=True))
    assert next(CotrainStream(recipe, tokenizer=tmp_path))["text_embedding"].shape == (8, 512, 3)


def test_text_from_a_transform_is_refused(recipe):
    register_transform("reworded")(lambda sample, rng: sample | {"text": "something else"})
    precompute_text(recipe, WORDS)
    with pytest.raises(CotrainError, match=r"no embedding of the prompt 'something else'.*paraphrases"):
        next(CotrainStream(recipe, transforms=["reworded"]))
