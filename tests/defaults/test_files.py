"""Files as people and their tools really write them."""

import unicodedata
from contextlib import suppress

import numpy as np
import pytest

from cotrain import CotrainError, CotrainStream
from cotrain.cli.main import main
from tests.formats.clip_files import clip_bytes, write_files, write_tar
from tests.formats.hdf5_files import film, numbers, write_hdf5
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import read_paint
from tests.reading.expecting import prompt_of


@pytest.fixture
def clips(tmp_path):
    return write_files(tmp_path / "clips", {f"{number}.mp4": number for number in range(3)})


@pytest.mark.parametrize(
    ("text", "episodes"),
    [("0\n2\n", {0, 2}), ("0, 2\n", {0, 2}), ("0\n", {0}), ("episode_index\r\n0\r\n2\r\n", {0, 2})],
)
def test_a_plain_list_of_episodes(clips, tmp_path, small_recipe, text, episodes):
    write_files(tmp_path, {"list.txt": text})
    stream = CotrainStream(small_recipe({"path": clips, "episodes": tmp_path / "list.txt"}))
    assert set(stream.sample_at(range(40))["episode_index"].tolist()) == episodes


def test_a_table_is_not_taken_for_a_list_of_episodes(clips, tmp_path, small_recipe):
    write_files(tmp_path, {"list.csv": "0,1\n2,1\n"})
    with pytest.raises(CotrainError, match="neither an episode"):
        CotrainStream(small_recipe({"path": clips, "episodes": tmp_path / "list.csv"}))


def test_paraphrases_that_repeat_a_key_are_refused(clips, tmp_path, small_recipe):
    write_files(tmp_path, {"more.json": '{"wave": ["greet"], "wave": ["hail"]}'})
    with pytest.raises(CotrainError, match="'wave' appears twice"):
        CotrainStream(small_recipe({"path": clips, "paraphrases": tmp_path / "more.json"}))


def test_an_accent_gives_one_id_however_it_is_encoded(clips, small_recipe):
    entries = [{"path": clips, "embodiment": {"name": unicodedata.normalize(form, "Küche")}} for form in ("NFC", "NFD")]
    streams = [CotrainStream(small_recipe(*some)) for some in (entries, entries[1:])]
    assert len({one for stream in streams for one in stream.sample_at(range(8))["embodiment_id"].tolist()}) == 1


@pytest.mark.parametrize(
    "rows",
    [
        [{"videos": ["v.mp4"], "start": start, "end": start + 2, "text": "stir"} for start in (0, 2)],
        [{"video_id": "v", "clip": [{"span": [start, start + 2], "caption": "stir"} for start in (0, 2)]}],
    ],
)
def test_lists_that_nest_their_videos_or_segments(tmp_path, small_recipe, rows):
    stream = CotrainStream(small_recipe(write_files(tmp_path, {"v.mp4": clip_bytes(7, 40), "clips.jsonl": rows})))
    assert read_paint(stream.sample(0, 1, 0)["images"][0, 0]).tolist() == [20, 7, 0]


EPISODE = simple_episode(film(0, 16), numbers(0, 16, 2), numbers(0, 16, 2), "wave")


def test_a_folder_with_one_version_below_it_opens(tmp_path, small_recipe):
    write_rlds(tmp_path / "toy/1.0.0", [EPISODE])
    assert CotrainStream(small_recipe({"path": tmp_path / "toy", "fps": 5})).dataset_names == ["toy"]


def test_shards_of_another_count_are_named(tmp_path, small_recipe):
    [shard] = write_rlds(tmp_path, [EPISODE]).glob("*.tfrecord*")
    shard.rename(str(shard).replace("of-00001", "of-00004"))
    with pytest.raises(CotrainError, match="of-00004"):
        CotrainStream(small_recipe({"path": tmp_path, "fps": 5}))


@pytest.mark.parametrize("path", ["", "list.json"])
def test_a_list_may_be_called_list(tmp_path, small_recipe, path):
    write_files(tmp_path, {"a.mp4": 0, "list.json": [{"video": "a.mp4", "caption": "stir the soup"}]})
    assert "stir the soup" in prompt_of(CotrainStream(small_recipe(tmp_path / path)))


def test_a_tars_caption_may_have_two_suffixes(tmp_path, small_recipe):
    members = {}
    for number, text in enumerate(["stir", "pour"]):
        caption = f'{{"caption": "{text}"}}'.encode()
        members |= {f"{text}.mp4": clip_bytes(number), f"{text}.info.json": caption, f"{text}.mp4.json": b'{"fps": 10}'}
    write_tar(tmp_path / "0.tar", members)
    assert prompt_of(CotrainStream(small_recipe(tmp_path)), "0.tar/stir.mp4").endswith("stir")


def test_init_drafts_the_options_of_an_unknown_file_and_lists_what_it_leaves_out(tmp_path, capsys):
    arrays = {"action": numbers(0, 16, 2), "qpos": numbers(0, 17, 2), "forces": np.ones((17, 6)), "eye": film(0, 17)}
    path = write_hdf5(
        tmp_path / "data/all.h5", {f"take{n}/{name}": one for n in range(2) for name, one in arrays.items()}
    )
    with suppress(SystemExit):
        main(["init", str(path), "datasets.0.fps=10", "-o", str(tmp_path / "robot.yaml")])
    draft = " ".join((tmp_path / "robot.yaml").read_text().replace("#", "").split())
    assert "forces [6]" in draft
    assert "{episodes: 'take{episode}', length_from: action, final_observation: true}" in draft
    assert "datasets.0.options.final_observation=true" in capsys.readouterr().out
