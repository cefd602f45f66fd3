"""Text and pictures as settings, upright videos, and the preview of history and goal."""

import colorsys
import json
import pickle

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from cotrain import CotrainCollator, CotrainError, DreamTransform
from cotrain.cli.main import main
from cotrain.text.tokenizer import load_tokenizer
from tests.painted import RAW, painted_dataset, read_paint
from tests.reading.editing import encode_turned, pictures
from tests.stream.damage import video_of


def test_the_default_instruction_the_negative_prompt_and_the_length_are_settings(subtasks, stream_with, tokenizer):
    text = {"default_instruction": "Move.", "negative_prompt": "blurry", "length": 20}
    entry = subtasks | {"embodiment": RAW | {"prompt": "{instruction}"}}
    stream, ids = stream_with(entry, text=text, always_use_default_instruction=True), load_tokenizer(tokenizer).encode
    picture = np.zeros((24, 32, 3), np.uint8)
    observation = {"video.front": picture, "video.side": picture, "observation.state": np.zeros(4)}
    for batch in (next(stream), stream.processor().encode(observation)):
        assert batch["text"].tolist() == [ids("move.")[0][:20].tolist()]
        assert batch["text_negative"].tolist() == [ids("blurry")[0][:20].tolist()]


def test_dropout_to_empty_text_happens_in_training_only(subtasks, stream_with):
    stream = stream_with(subtasks, text={"empty_prob": 0.25}, batch_size=200)
    tokens = next(stream)["text_attention_mask"].sum(dim=1)
    assert 30 < (tokens == 1).sum() < 70
    assert stream_with(subtasks, text={"empty_prob": 1}).sample()["text_attention_mask"].sum() > 1


def word_tokenizer(folder, controls, template=None):
    words = [*controls, "[", "]", "SEP", "lift", "it"]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token=controls[0]))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(controls)
    if template:
        backend.post_processor = processors.TemplateProcessing(
            template, special_tokens=[(one, words.index(one)) for one in controls]
        )
    backend.save(str(folder / "tokenizer.json"))
    return folder


def test_a_vocabulary_of_whole_words_gives_its_unknown_id(tmp_path):
    tokenizer = load_tokenizer(word_tokenizer(tmp_path, ["<unk>", "</s>", "<pad>"]))
    assert tokenizer.encode("lift that")[0][:4].tolist() == [6, 0, 1, 2]


def test_another_tokenizer_has_its_own_control_ids_and_text_stays_text(tmp_path):
    folder = word_tokenizer(tmp_path, ["[UNK]", "[PAD]", "[CLS]", "[SEP]"], "[CLS] $A [SEP]")
    collator = pickle.loads(pickle.dumps(CotrainCollator(folder, text_length=7)))
    batch = collator([{"text": text} for text in ("lift it", "lift [SEP]", "it " * 9, "")])
    assert batch["text"].tolist() == [
        [2, 7, 8, 3, 1, 1, 1],
        [2, 7, 4, 6, 5, 3, 1],
        [2, 8, 8, 8, 8, 8, 3],
        [2, 3, *[1] * 5],
    ]
    assert batch["text_attention_mask"].sum(dim=1).tolist() == [4, 6, 7, 2]


def test_a_padding_token_with_no_usual_name_is_asked_for(tmp_path):
    folder = word_tokenizer(tmp_path, ["<?>", "<eot>"])
    with pytest.raises(CotrainError, match=r"`text\.pad_token`"):
        CotrainCollator(folder)
    assert CotrainCollator(folder, text_length=3, pad_token="<eot>")([{"text": "lift"}])["text"].tolist() == [[5, 1, 1]]


def jittered(colour, **strengths):
    jitter = dict.fromkeys(("brightness", "contrast", "saturation", "hue"), 0) | strengths
    transform = DreamTransform({}, video={"height": 8, "width": 8, "jitter": jitter})
    video = np.broadcast_to(np.uint8(colour), (1, 1, 8, 8, 3))
    return np.array([transform({"video": video})["images"][0, 4, 4] for _ in range(200)]).astype(int)


def test_the_jitters_strengths_are_settings():
    assert (jittered([200, 100, 50]) == [200, 100, 50]).all()
    brightness = jittered([100] * 3, brightness=0.8)[:, 0]
    assert 20 <= brightness.min() < 30 < 170 < brightness.max() <= 180
    turned = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in jittered([0, 200, 200], hue=0.45) / 200])
    assert 0.04 < turned[:, 0].min() < 0.08 < 0.92 < turned[:, 0].max() < 0.96
    np.testing.assert_allclose(turned[:, 1:], 1, atol=0.01)


def test_preview_shows_history_and_goal(subtasks, small_recipe, tmp_path):
    (recipe := tmp_path / "mix.yaml").write_text(
        json.dumps(small_recipe(subtasks, window={"history": [-2, -1], "goal": "last"}))
    )
    for name in ("look.html", "look.png"):
        with pytest.raises(SystemExit, match="0"):
            main(["preview", str(recipe), "-o", str(tmp_path / name), "--clips", "1"])
    page = (tmp_path / "look.html").read_text()
    assert page.count("data:image/jpeg") == 3
    assert "<figcaption>goal</figcaption>" in page
    assert Image.open(tmp_path / "look.png").width == 8 * 260 + 4


@pytest.mark.parametrize(("turns", "by_hand"), [(1, {}), (2, {}), (3, {}), (2, {"rotate": 180})])
def test_phone_video_is_upright_and_is_not_turned_twice(tmp_path, stream_with, turns, by_hand):
    view = {"name": "front"} | by_hand
    root = painted_dataset(tmp_path, [20])
    encode_turned(video_of(root, 0), pictures(0, 20), quarter_turns=turns, mirrored=False)
    stream = stream_with({"path": root, "embodiment": RAW | {"views": [view]}})
    for batch in (next(stream), stream.sample(start=2)):
        assert read_paint(batch["images"][0])[:, 0].tolist() == batch["frame_index"][0].tolist()
