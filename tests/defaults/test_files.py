"""Files as people and their tools really write them."""

import unicodedata

import pytest

from cotrain import CotrainError, CotrainStream
from tests.formats.clip_files import clip_bytes, write_files
from tests.painted import read_paint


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
    with pytest.raises(CotrainError, match="neither an episode number"):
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
