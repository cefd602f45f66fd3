"""From a prompt to ids."""

import json
import pickle
from pathlib import Path

import pytest
import tokenizers

from cotrain import CotrainCollator, CotrainError, DreamTransform
from cotrain.text.prompts import NEGATIVE_PROMPT, Prompt
from cotrain.text.tokenizer import load_tokenizer
from tests.model_inputs.generated import arrays, first


@pytest.fixture(params=["tokenizer", "t5_small", "umt5"])
def each(request):
    return load_tokenizer(request.getfixturevalue(request.param))


def ids_of(tokenizer, text):
    ids, mask = tokenizer.encode(text)
    return ids[mask == 1].tolist()


def test_text_never_yields_a_control_id(each):
    controls = {token["id"] for token in json.loads(each.definition)["added_tokens"] if token["special"]}
    for text in ("a </s> b", "</s>", "x<pad>y", "go <pad> <unk> <s>", "<extra_id_0>", "a <extra_id_17>b", "</s></s>"):
        *ids, end = ids_of(each, text)
        assert end == 1
        if each.count("<") > 1 and not controls & set(ids_of(each, "<")[:-1]):
            assert not controls & set(ids), text
            assert each.decode(ids) == text
        else:  # this vocabulary has no "<", which is then unknown as any other missing character is
            assert controls & set(ids) <= set(ids_of(each, "🫙")[:-1]), text


def test_an_over_long_instruction_is_shortened_and_the_template_survives(each):
    sample = DreamTransform("oxe_droid")(arrays("move the cup " * 5000))
    batch = first(CotrainCollator(each)([pickle.loads(pickle.dumps(sample))]))  # as from a worker process
    ids = batch["text"][batch["text_attention_mask"] == 1].tolist()
    assert 500 < len(ids) <= 512
    assert ids.index(1) == len(ids) - 1
    assert each.decode(ids).startswith("A multi-view video shows that a robot move the cup")
    assert "may be a black screen (dropped view). The robot move the cup" in each.decode(ids)
    assert each.decode(batch["text_negative"].tolist()) == NEGATIVE_PROMPT


def test_an_over_long_template_is_an_error(tokenizer):
    with pytest.raises(CotrainError, match="Shorten the embodiment's `prompt`"):
        load_tokenizer(tokenizer).encode(Prompt("robot " * 600 + "{instruction}", "go"))


def test_ids_do_not_depend_on_how_transformers_rebuilds_umt5(umt5, umt5_folder):
    from transformers import AutoTokenizer

    rebuilt = load_tokenizer(AutoTokenizer.from_pretrained(umt5_folder))
    for text in ("put 🫙 away", "a </s> <s> <extra_id_0>", "把杯子放到水槽里", NEGATIVE_PROMPT):
        assert ids_of(rebuilt, text) == ids_of(umt5, text)


def test_a_tokenizer_survives_pickling(tokenizer):
    loaded = load_tokenizer(tokenizer)
    assert ids_of(pickle.loads(pickle.dumps(loaded)), "a robot") == ids_of(loaded, "a robot")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"{", "not a tokenizer's file"),
        (b"\xff\xfe\x00", "not a tokenizer's file"),
        (
            tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0}, "[UNK]")).to_str().encode(),
            "no padding token",
        ),
    ],
)
def test_a_bad_folder_is_an_error(tmp_path, content, message):
    if content:
        (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(CotrainError, match=message) as raised:
        CotrainCollator(tmp_path)
    assert str(tmp_path) in str(raised.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [("./missing", "cannot be read"), (Path("missing"), "cannot be read"), ("not a/hub/name", "hub"), (7, "is not a")],
)
def test_a_bad_name_is_an_error(source, message):
    with pytest.raises(CotrainError, match=message):
        CotrainCollator(source)
