"""Each sample has its own instruction, in one wording."""

import pytest

from cotrain import CotrainDataset, CotrainError, CotrainStream
from cotrain.text.tokenizer import load_tokenizer
from tests.formats.clip_files import clip_bytes, write_files, write_tar
from tests.formats.hdf5_files import film, numbers, write_hdf5
from tests.painted import read_paint
from tests.reading.expecting import prompt_of

BARE = {"name": "bare", "prompt": "{instruction}"}


@pytest.fixture
def prompts(small_recipe, tokenizer):
    """Each video's number, with each prompt that it gets."""

    def drawn(path, **entry):
        batch = CotrainStream(small_recipe({"path": path, "embodiment": BARE, **entry})).sample_at(range(48))
        texts = (load_tokenizer(tokenizer).decode(ids) for ids in batch["text"].tolist())
        return set(zip(read_paint(batch["images"][:, 0])[:, 1].tolist(), texts, strict=True))

    return drawn


@pytest.mark.parametrize(
    ("caption", "wordings"),
    [
        ("open it | pull it | slide it", {"open it", "pull it", "slide it"}),
        ("open it |  | ", {"open it"}),
        ("#C she opens it #unsure", {"she opens it"}),
    ],
)
def test_a_sample_has_one_wording_and_no_tags(tmp_path, prompts, caption, wordings):
    assert prompts(write_files(tmp_path, {"a.mp4": 0, "a.txt": caption})) == {(0, one) for one in wordings}


def test_sidecars_whose_names_differ_in_case(tmp_path, prompts):
    files = {"aB.mp4": 0, "aB.txt": "open", "Ab.mp4": 1, "Ab.txt": "pour", "AB.mp4": 2, "C.mp4": 3, "c.TXT": "stir"}
    expected = {(0, "open"), (1, "pour"), (2, "perform the default behavior."), (3, "stir")}
    assert prompts(write_files(tmp_path, files)) == expected


def test_a_tar_that_repeats_a_name_is_refused(tmp_path, prompts):
    write_tar(tmp_path / "0.tar", {"take.mp4": clip_bytes(0), "./take.mp4": clip_bytes(1)})
    with pytest.raises(CotrainError, match=r"two files called take\.mp4"):
        prompts(tmp_path)


def test_a_quote_that_takes_in_later_rows_is_refused(tmp_path, prompts):
    write_files(tmp_path, {"a.mp4": 0, "metadata.tsv": 'video\tcaption\na.mp4\t"stop, he says\na.mp4\tcut 12"\n'})
    with pytest.raises(CotrainError, match=r"metadata\.tsv, line 2: a quote"):
        prompts(tmp_path)
    assert prompts(write_files(tmp_path, {"metadata.tsv": 'video\tcaption\na.mp4\t"stop\nand go"\n'})) == {
        (0, "stop and go")
    }


def test_robomimics_instruction_attribute(tmp_path, prompts):
    arrays = {"data/demo_0/actions": numbers(0, 16, 7), "data/demo_0/obs/front_image": film(0, 16)}
    path = write_hdf5(tmp_path / "a.hdf5", arrays, {"data/demo_0": {"language_instruction": "lift it"}})
    assert {text for _, text in prompts(path, fps=20)} == {"lift it"}


@pytest.mark.parametrize(
    ("template", "message"),
    [("At {speed}: {instruction}", "has {speed}"), ("word " * 600 + "{instruction}", "text.length")],
)
def test_a_template_that_cannot_serve_is_refused_at_set_up(tmp_path, small_recipe, template, message):
    write_files(tmp_path, {"a.mp4": 0, "a.txt": "wave"})
    recipe = small_recipe(
        tmp_path, {"path": tmp_path, "embodiment": {"prompt": template}, "schedule": {10**7: 0, 10**8: 1}}
    )
    with pytest.raises(CotrainError, match=message):
        CotrainStream(recipe)
    with pytest.raises(CotrainError, match=message):
        CotrainDataset(recipe).collator()


@pytest.mark.parametrize(
    ("caption", "ending"),
    [
        ("#C C opens the door", "that a human opens the door"),
        ("A person pours water", "that a human pours water"),
        ("The kettle boils", "that the kettle boils"),
        ("The user manuals lie there", "that the user manuals lie there"),
        ("In this video, a man cooks", "that in this video, a man cooks"),
        ("pour water", "that a human pour water"),
    ],
)
def test_a_caption_that_is_a_sentence_gets_no_second_subject(tmp_path, small_recipe, caption, ending):
    write_files(tmp_path, {"a.mp4": 0, "a.txt": caption})
    assert prompt_of(CotrainStream(small_recipe({"path": tmp_path, "embodiment": "mecka_hands"}))).endswith(ending)
