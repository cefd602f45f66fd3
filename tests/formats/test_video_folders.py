"""Video with captions: each layout gives the right frames and text, and a doubtful list is refused."""

import gzip
import io
import json
import os
from fractions import Fraction

import av
import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.formats import DataFault
from cotrain.formats.detect import open_dataset
from cotrain.storage.base import Changed
from cotrain.storage.local import Folder
from cotrain.testing import Encoding, write_video
from tests.formats.clip_files import clip_bytes, write_files, write_tar
from tests.painted import FAST, paint, read_paint
from tests.reading.expecting import assert_episodes, painted_in, prompt_of

CLIPS = {"a.mp4": 0, "b.mp4": 1}
WHOLE = [("wave", 0, range(20)), ("nod", 1, range(20))]
PARTS = [("wave", 0, range(5, 15)), ("nod, twice", 0, range(12, 20))]
ROWS = [{"video": "a.mp4", "prompt": "wave"}, {"video": "b.mp4", "prompt": "nod"}]


def reader_of(path, fps=None, rate=None, format=None, **options):
    dataset = open_dataset(str(path), format=format, fps=fps, rate=rate, options=options, retry_seconds=0)
    return dataset.reader(cameras=["video"], texts=list(dataset.schema.texts))


def painted(reader, episode):
    """[rows, 3]: frame, clip and camera."""
    clip = reader.track(episode, "video").read(np.arange(reader.index.lengths[episode])).clip
    luma = clip.pixels[clip.order, : clip.height * clip.width]
    return read_paint(luma.reshape(-1, clip.height, clip.width, 1))


def assert_clips(reader, expected):
    """Each clip's caption, painted number and frames."""
    found = [(reader.index.texts_at(at, 0), painted(reader, at)) for at in range(len(reader.index.ids))]
    assert [(texts[0], {*paints[:, 1].tolist()}, paints[:, 0].tolist()) for texts, paints in found] == [
        (text, {number}, list(frames)) for text, number, frames in expected
    ]


LAYOUTS = {
    "beside": {"2.mp4": 0, "2.txt": "wave\n", "10.MP4": 1, "10.TXT": "nod".encode("utf-16"), "._2.mp4": b"x"},
    "json beside": {**CLIPS, "a.json": {"caption": "wave"}, "b.json": {"caption": ["nod"]}, "config.json": {"n": 1}},
    "metas": {"videos/0.mp4": 0, "videos/1.mp4": 1, "metas/0.txt": "wave", "metas/1.txt": "nod"},
    "csv": {**CLIPS, "metadata.csv": "\ufeffvideo,prompt\na.mp4,wave\n./b.mp4,nod"},
    "json": {**CLIPS, "metadata.json": ROWS},
    "wrapped json": {**CLIPS, "train.json": {"version": 1, "data": ROWS}},
    "jsonl": {**CLIPS, "metadata.jsonl": ROWS},
    "parquet": {**CLIPS, "metadata.parquet": ROWS},
    "a list in each folder": {
        "x/0.mp4": 0,
        "y/0.mp4": 1,
        "x/metadata.jsonl": [{"file_name": "0.mp4", "text": "wave"}],
        "y/metadata.csv": "file_name,text\n0.mp4,nod",
    },
    "lines": {**CLIPS, "videos.txt": "a.mp4\r\nb.mp4\r\n\r\n", "prompts.txt": "wave\n\nnod"},
    "captions by name": {**CLIPS, "captions.json": {"a.mp4": ["wave"], "b.mp4": "nod"}},
    "with pictures": {**CLIPS, "list.json": [ROWS[0], {"video": "c.jpg", "prompt": "a cat"}, ROWS[1]]},
    "windows paths": {"v/a.mp4": 0, "v/b.mp4": 1, "list.csv": "path,text\nv\\a.mp4,wave\nV\\B.MP4,nod"},
    "lines saved as json": {**CLIPS, "train.json": "".join(f"{json.dumps(row)}\n" for row in ROWS)},
    "an array saved as jsonl": {**CLIPS, "train.jsonl": json.dumps(ROWS, indent=1)},
    "pandas by column": {**CLIPS, "l.json": {key: {"0": ROWS[0][key], "7": ROWS[1][key]} for key in ROWS[0]}},
    "pandas split": {**CLIPS, "l.json": {"columns": ["video", "text"], "data": [[*row.values()] for row in ROWS]}},
    "pandas csv": {**CLIPS, "l.csv": ",video,text\n0,a.mp4,wave\n1,b.mp4,nod"},
    "two lists in one": {**CLIPS, "l.json": {"videos": [{"video_id": "a"}], "sentences": ROWS}},
    "tags are no segments": {**CLIPS, "l.json": [ROWS[0] | {"clips": []}, ROWS[1] | {"annotations": [{"n": 1}] * 2}]},
    "an unusual column": {**CLIPS, "l.csv": "Take 2\nid;Datei;text\n7;a.mp4;wave\n8;b.mp4;nod"},
    "an id beside the path": {**CLIPS, "l.csv": "video,clip_name,text\n7,a.mp4,wave\n7,b.mp4,nod"},
    "annotations": {"videos/a.mp4": 0, "videos/b.mp4": 1, "annotations/train.json": ROWS},
    "beside its spreadsheet": {**CLIPS, "l.xlsx": b"PK", "l.json": ROWS},
    "list and text files": {**CLIPS, "list.csv": "video\na.mp4\nb.mp4", "a.txt": "wave", "b.txt": "nod"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_clips(tmp_path, layout):
    assert_clips(reader_of(write_files(tmp_path, LAYOUTS[layout])), WHOLE)


CLEAN = 'video,start,end,caption\na.mp4,0.5,1.5,wave\na.mp4,1.2,2,"nod, twice"\n'
SEMICOLONS = "video;start;end;caption\r\na.mp4;0,5;1,5;wave\r\na.mp4;1,2;2;nod, twice\r\n"
SEGMENTS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "three decimals": SEMICOLONS.replace("0,5;1,5", "0,500;1,500").replace("1,2", "1,200"),
    "tabs in UTF-16": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title and empty rows": "sep=;\nVideo;;;\n;;;\n" + SEMICOLONS.replace("\r\n", "\r\n;;;\r\n\r\n"),
    "letter case and spaces": CLEAN.replace("video,start,end,caption", "File Name, Start (s), END TIME ,Caption,,"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "joined": CLEAN.replace("wave\n", "wave\n\ufeffvideo,start,end,caption\n"),
    "milliseconds": 'video,start_ms,end_ms,text\na.mp4,500,1500,wave\na.mp4,1200,2000,"nod, twice"',
    "frames": 'video,start_frame,stop_frame,text\na.mp4,5,15,wave\na.mp4,12.0,,"nod, twice"',
    "durations": 'video,start,duration,text\na.mp4,.5,1,wave\na.mp4,1.2,0.9,"nod, twice"',
    "a count of frames": 'video,start_frame,num_frames,text\na.mp4,5,10,wave\na.mp4,12,8,"nod, twice"',
    "finish": CLEAN.replace("end", "finish"),
    "fractions of milliseconds": 'video,start_ms,end_ms,text\na.mp4,500.000,1500.000,wave\na.mp4,1200,,"nod, twice"',
    "a pair in a cell": 'video,segment,text\na.mp4,"[0.5, 1.5]",wave\na.mp4,"[1.2, 2]","nod, twice"',
    "Panda-70M": "videoID,timestamp,caption,score\n"
    """a,"[['0:00:00.500', '0:00:01.500'], ['0:00:01.200', '0:00:02.000']]","['wave', 'nod, twice']","[0.4, 0.5]\"""",
    "times before frames": "video_id,start_timestamp,stop_timestamp,start_frame,stop_frame,narration\n"
    'a,00:00:00.50,00:00:01.50,30,90,wave\na,00:00:01.20,00:00:02.00,72,120,"nod, twice"',
}


@pytest.mark.parametrize("form", SEGMENTS)
def test_overlapping_segments_however_the_list_was_saved(tmp_path, form):
    assert_clips(reader_of(write_files(tmp_path, {"a.mp4": 0, "list.csv": SEGMENTS[form]})), PARTS)


def test_nested_windows_include_their_last_frame(tmp_path):
    windows = [{"start_frame": part[0], "end_frame": part[-1], "caption": text} for text, _, part in PARTS]
    write_files(tmp_path, {"a.mp4": 0, "l.jsonl": [{"vision_path": "a.mp4", "duration": 2, "t2w_windows": windows}]})
    assert_clips(reader_of(tmp_path), PARTS)


SPANS, SAID = [[0.5, 1.5], [1.2, 2]], ["wave", "nod, twice"]
NESTED = {
    "pairs": [{"video": "a.mp4", "segment": span, "text": text} for span, text in zip(SPANS, SAID, strict=True)],
    "ActivityNet": {"a": {"duration": 2, "timestamps": SPANS, "sentences": SAID}},
    "HowTo100M": {"a": {"start": [0.5, 1.2], "end": [1.5, 2], "text": SAID}},
    "YouCook2": {"database": {"a": {"annotations": [{"segment": SPANS[at], "sentence": SAID[at]} for at in (0, 1)]}}},
    "below a caption and bounds of the whole": [
        {"video": "a.mp4", "caption": "gestures", "start": 0, "end": 2}
        | {"clips": [{"span": SPANS[at], "text": SAID[at]} for at in (0, 1)]}
    ],
    "beside a caption of the whole": {"a": {"caption": "gestures", "timestamps": SPANS, "sentences": SAID}},
    "by file": {"a.mp4": [{"start": SPANS[at][0], "end": SPANS[at][1], "text": SAID[at]} for at in (0, 1)]},
}


@pytest.mark.parametrize("form", NESTED)
def test_segments_however_json_nests_them(tmp_path, form):
    assert_clips(reader_of(write_files(tmp_path, {"a.mp4": 0, "l.json": NESTED[form]})), PARTS)


@pytest.mark.parametrize("form", ["pairs", "below a caption and bounds of the whole"])
def test_parquet_holds_segments_as_json_does(tmp_path, form):
    assert_clips(reader_of(write_files(tmp_path, {"a.mp4": 0, "l.parquet": NESTED[form]})), PARTS)


DOUBTFUL_BOUNDS = {
    "offset,duration|0.5,1": {"start_column": "offset"},
    "in,out|0.5,1.5": {"start_column": "in", "stop_column": "out"},
    "start,duration_ms|0.5,1000": {"length_column": "duration_ms"},
    "start_frame,duration|5,10": {"length_column": "duration"},
    "clip_start_sec,clip_end_sec,video_start_sec,video_end_sec|0,1,0.5,1.5": {
        "start_column": "video_start_sec",
        "stop_column": "video_end_sec",
    },
}


@pytest.mark.parametrize("bounds", DOUBTFUL_BOUNDS)
def test_bounds_that_leave_a_doubt_are_asked_for_and_then_read(tmp_path, bounds):
    names, cells = bounds.split("|")
    write_files(tmp_path, {"a.mp4": 0, "l.csv": f"video,text,{names}\na.mp4,wave,{cells}"})
    with pytest.raises(CotrainError, match=rf"l\.csv: .*`{next(iter(DOUBTFUL_BOUNDS[bounds]))}`"):
        reader_of(tmp_path)
    assert_clips(reader_of(tmp_path, **DOUBTFUL_BOUNDS[bounds]), PARTS[:1])


def test_options_choose_among_a_list_s_bounds(tmp_path):
    write_files(tmp_path, {"a.mp4": 0, "l.csv": "video,text,start,end,start_frame,end_frame\na.mp4,wave,0,1,5,15"})
    assert_clips(reader_of(tmp_path, unit="frames"), PARTS[:1])
    assert_clips(reader_of(tmp_path, stop_column=False), WHOLE[:1])


def test_a_missing_video_is_not_made_up_from_another_split(tmp_path):
    lists = {f"{split}/metadata.csv": "file_name,text\n0.mp4,wave" for split in ("test", "train")}
    assert list(reader_of(write_files(tmp_path, {"test/0.mp4": 0, **lists})).index.faults) == [1]


def test_ids_of_videos_outside_the_dataset_are_told_a_path_that_works(tmp_path):
    write_files(tmp_path, {"film/a.mp4": 0, "notes/l.csv": "video_id,text\na,wave"})
    with pytest.raises(CotrainError, match="a folder that holds both"):
        reader_of(tmp_path / "notes/l.csv", video_folder="../film")
    assert_clips(reader_of(tmp_path, format="videos", list="notes/l.csv"), WHOLE[:1])


def test_the_tables_beside_numbered_tars_are_not_lists(tmp_path):
    for number, text in enumerate([b"wave", b"nod"]):
        write_tar(tmp_path / f"0{number}.tar", {f"{number}.mp4": clip_bytes(number), f"{number}.txt": text})
        write_files(tmp_path, {f"0{number}.parquet": ROWS, f"0{number}_stats.json": {"count": 1}})
    assert_clips(reader_of(tmp_path), WHOLE)


def test_thousands_are_not_taken_for_fractions_in_a_field(tmp_path, small_data):
    write_files(tmp_path, {**CLIPS, "l.csv": 'video,text,views\na.mp4,wave,"1,250"\nb.mp4,nod,900'})
    with pytest.raises(CotrainError, match="1,250"):
        small_data({"path": tmp_path, "where": {"views": {"min": 500}}})


def test_videos_alone_are_clips_and_their_names_can_be_captions(tmp_path):
    write_files(tmp_path, {"wave_hello/nod.mp4": 0, "README.md": "", "old.flv": b"x"})
    with pytest.raises(CotrainError, match="set `format: videos`"):
        reader_of(tmp_path)
    assert "old.flv" in open_dataset(str(tmp_path), format="videos").schema.notes[0]
    (tmp_path / "old.flv").unlink()
    assert "No captions were found" in reader_of(tmp_path).notes[0]
    assert_clips(reader_of(tmp_path, caption_from="folder"), [("wave hello", 0, range(20))])
    assert_clips(reader_of(tmp_path, caption_from="file"), [("nod", 0, range(20))])


@pytest.mark.parametrize(
    ("files", "message"),
    [({"l.xlsx": b"PK"}, "Save it as CSV"), ({"a.json": [{"start": 0, "text": "wave"}]}, r"a\.json: .* is not text")],
)
def test_captions_that_cannot_be_read_are_not_passed_over(tmp_path, files, message):
    with pytest.raises(CotrainError, match=message):
        reader_of(write_files(tmp_path, {"a.mp4": 0, **files}))


@pytest.mark.parametrize("prefix", ["/home/someone/set", "D:\\set", "s3://bucket/set"])
def test_a_list_from_another_machine_is_told_its_prefix(tmp_path, prefix):
    write_files(tmp_path, {"v/a.mp4": 0, "l.csv": f"video,text\n{prefix}/v/a.mp4,wave"})
    with pytest.raises(CotrainError) as caught:
        reader_of(tmp_path)
    assert f"`strip_prefix: {prefix}`".replace("\\", "/") in str(caught.value)
    assert_clips(reader_of(tmp_path, strip_prefix=prefix), WHOLE[:1])


def test_a_narration_lasts_until_the_next(tmp_path):
    said = [{"timestamp_sec": 1.2, "narration_text": "nod"}, {"timestamp_sec": 0.5, "narration_text": "wave"}]
    narrations = {"a": {"narration_pass_2": {"narrations": said}}, "b": {"status": "redacted"}}
    write_files(tmp_path, {"full/a.mp4": 0, "narration.json": narrations})
    assert_clips(reader_of(tmp_path), [("nod", 0, range(12, 20)), ("wave", 0, range(5, 12))])


def test_other_columns_and_folders_are_named_in_options(tmp_path):
    write_files(tmp_path, {"film/a.mp4": 0, "notes/l.csv": "Datei;Von;Bis;Satz\na;5;14;wave\na;12;19;nod, twice"})
    columns = {"path_column": "datei", "text_column": "Satz", "start_column": "von", "stop_column": "bis"}
    options = {"video_folder": "../film", "unit": "frames", "stop_is_last_frame": True}
    write_files(tmp_path, {"notes/l.csv": (tmp_path / "notes/l.csv").read_text().replace("\na;", "\na.mp4;")})
    assert_clips(reader_of(tmp_path / "notes/l.csv", **columns, **options), PARTS)


def test_captions_stay_text_and_may_have_several_wordings(tmp_path):
    reader = reader_of(write_files(tmp_path, {**CLIPS, "l.csv": "video,text,text_2\na.mp4,007,null\nb.mp4,1e3,"}))
    assert [reader.index.texts_at(at, 0) for at in (0, 1)] == [("007", "null"), ("1e3", None)]


REFUSED = {
    "video,text\na.mp4,wave, twice": "line 2: it has more cells",
    'video,text\na.mp4,"wave\nb.mp4,nod': "line 2: not valid CSV",
    "video,text\na.mp4,caf\xe9".encode("latin-1"): "line 2: not UTF-8",
    "a.mp4,wave": "no header names a column",
    "video,Satz\na.mp4,wave": "`text_column`",
    "video,text,Text\na.mp4,a,b": "two columns",
    "video,text\n,wave": "line 2: video is empty",
    "video,text\n": "lists no video",
    'video,start,end,text\na.mp4,0,"1,250",wave': "a fraction or thousands",
    "video,start,end,text\na.mp4,soon,1,wave": "line 2: start is 'soon'",
    "video,start,end,text\na.mp4,-1,1,wave": "line 2: start is '-1'",
    "video,start_frame,text\na.mp4,1.5,wave": "whole number of frames",
    "video,action start,action end,text\na.mp4,0,1,wave": "`start_column`",
    "video,clipStartAt,text\na.mp4,1,wave": "`start_column`",
    "video,span,text\na.mp4,0:01-0:02,wave": "whether span mark",
    "video,cut,text\na.mp4,1-2,wave": "whether cut mark",
    "video,timestamp,text\na.mp4,1.5,wave": "whether timestamp mark",
    "video,start,num_frames,text\na.mp4,1,5,wave": "whether num_frames says where",
    "video;start_ms;end_ms;text\na.mp4;0;1.500;wave": "a fraction or thousands",
    "video,span,text\na.mp4,[soon],wave": "line 2: span is '[soon]'",
    "video,text\nc,wave": "could be any of x/c.mp4, y/c.mp4",
    "video,text\nhttps://example.invalid/a.mp4,wave": "not on this machine",
    "video,text," + ",".join(map(str, range(1000))): "past the limit",
}


@pytest.mark.parametrize("content", REFUSED, ids=REFUSED.values())
def test_a_doubtful_list_is_refused(tmp_path, content):
    write_files(tmp_path, {**CLIPS, "x/c.mp4": 0, "y/c.mp4": 1, "list.csv": content})
    with pytest.raises(CotrainError, match=r"list\.csv") as caught:
        reader_of(tmp_path)
    assert REFUSED[content] in str(caught.value)


def test_several_lists_and_lines_that_do_not_pair_are_refused(tmp_path):
    write_files(tmp_path, {**CLIPS, "train.json": ROWS, "videos.txt": "a.mp4\nb.mp4", "prompts.txt": "wave"})
    with pytest.raises(CotrainError, match=r"2 lines, and prompts\.txt has 1"):
        reader_of(tmp_path)
    write_files(tmp_path, {"prompts.txt": "wave\nnod"})
    with pytest.raises(CotrainError, match=r"any of train\.json, videos\.txt"):
        reader_of(tmp_path)
    assert_clips(reader_of(tmp_path, list="train.json"), WHOLE)


@pytest.mark.parametrize("path", ["../b.mp4", "x/../../b.mp4", "..\\b.mp4", "ROOT/b.mp4", "ROOT/in/../b.mp4"])
def test_a_path_leaves_the_dataset_only_if_the_recipe_allows_it(tmp_path, path):
    listed = f"video,text\nROOT/in/a.mp4,wave\n{path},nod".replace("ROOT", str(tmp_path))
    write_files(tmp_path, {"in/a.mp4": 0, "b.mp4": 1, "in/list.csv": listed})
    for options in ({}, {"video_folder": "."}):
        with pytest.raises(CotrainError, match=r"line 3: .* is outside the dataset.*allow_outside"):
            reader_of(tmp_path / "in", **options)
    assert_clips(reader_of(tmp_path / "in", allow_outside=True), WHOLE)


def test_a_bad_clip_is_a_fault_of_its_episode_alone(tmp_path):
    rows = ["a.mp4,0,2.5", "gone.mp4,,", "cut.mp4,,", "a.mp4,500,1500", "a.mp4,1,0.5"]
    listed = "video,start,end,text\n" + "".join(f"{row},wave\n" for row in rows)
    reader = reader_of(write_files(tmp_path, {"a.mp4": 0, "cut.mp4": clip_bytes(0)[:900], "l.csv": listed}))
    assert painted(reader, 0)[:, 0].tolist() == list(range(20))
    assert reader.notes[0].startswith("4 of 5 clips cannot be read")
    for episode, cause in enumerate(["gone.mp4: the file is missing", "cut.mp4", "lasts 2 seconds", "backwards"], 1):
        with pytest.raises(DataFault, match=cause):
            reader.track(episode, "video")


def test_a_sound_folder_gives_no_warning(tmp_path, small_data, caplog):
    small_data(write_files(tmp_path, {"a.mp4": clip_bytes(0, 30), "a.txt": "wave"}))
    assert caplog.messages == []


def test_files_of_other_sizes_and_rates_are_sampled_by_time(tmp_path, small_data):
    files = {"a.mp4": clip_bytes(0, 60, 30), "b.mp4": clip_bytes(1, 32, 16, (48, 48)), "a.txt": "a", "b.txt": "b"}
    write_files(tmp_path, files)
    assert_clips(reader_of(tmp_path), [("a", 0, range(60)), ("b", 1, [round(row * 16 / 30) for row in range(60)])])
    by_time = [("a", 0, range(0, 60, 3)), ("b", 1, [round(1.6 * row) for row in range(20)])]
    assert_clips(reader_of(tmp_path, fps=10), by_time)
    data = small_data({"path": tmp_path, "rate": 10})
    for episode, (_, _, frames) in enumerate(by_time):
        assert painted_in(data.sample(0, episode, 2))[0, :, 0].tolist() == list(frames)[2:15:3]


def test_times_are_a_players_where_the_pictures_start_late_and_pause(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video, sound = container.add_stream("libx264", 10, {"bf": "0"}), container.add_stream("pcm_s16le", 8000)
        video.height, video.width = 24, 32
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), layout="stereo")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(sound.encode(silence))
        for number, tenths in enumerate([10, 11, 12, 13, 14, 19, 20, 21]):
            frame = av.VideoFrame.from_ndarray(paint(number, 0, 0), format="rgb24")
            frame.pts, frame.time_base = tenths, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    write_files(tmp_path, {"l.csv": "video,start,end,text\na.mkv,1.2,2.1,wave"})
    assert_clips(reader_of(tmp_path), [("wave", 0, range(2, 7))])
    assert_clips(reader_of(tmp_path, rate=10), [("wave", 0, [2, 3, 4, 4, 4, 5, 5, 5, 6])])


@pytest.fixture
def tar(tmp_path):
    long = "é" * 80  # which takes a PAX header
    members = {"./0.left.mp4": clip_bytes(0), "./0.txt": b"wave", f"{long}.json": b'{"caption": "nod", "n": 4}'}
    return write_tar(tmp_path / "shard.tar", members | {f"{long}.mp4": clip_bytes(1)})


def test_tars_are_read_in_place(tar, small_data):
    assert_clips(reader_of(tar), WHOLE)
    write_tar(tar.with_name("two.tar"), {"a.bin": clip_bytes(2), "a.mp4": "a.bin", "a.txt": b"point"})
    assert_clips(reader := reader_of(tar.parent), [*WHOLE, ("point", 2, range(20))])
    assert reader.format.episode_fields(["n"]) == {"n": [None, 4, None]}
    assert small_data({"path": tar.with_name("*.tar")}).dataset_names == ["shard.tar", "two.tar"]


def test_a_tar_beside_its_unpacked_files_counts_once(tmp_path):
    files = {"a.mp4": clip_bytes(0), "a.txt": b"wave"}
    write_tar(tmp_path / "all.tar", files)
    assert_clips(reader_of(write_files(tmp_path, files)), WHOLE[:1])


@pytest.mark.parametrize("damage", ["in a member", "at a header", "header", "compressed"])
def test_a_damaged_tar_is_refused_rather_than_shortened(tar, damage):
    content = tar.read_bytes()
    at = content.index(b"./0.txt")
    damaged = {"in a member": content[:700], "at a header": content[:at], "compressed": gzip.compress(content)}
    tar.write_bytes(damaged.get(damage) or content[:at] + b"x" + content[at + 1 :])
    with pytest.raises(CotrainError, match=r"shard\.tar: .*(cut or corrupt|compressed)"):
        reader_of(tar)


def test_a_tar_that_changes_under_a_run_is_noticed(tar):
    reader = reader_of(tar)
    write_tar(tar, {"0.left.mp4": clip_bytes(2)})
    with pytest.raises(Changed):
        painted(reader, 0)


@pytest.fixture
def opened(monkeypatch):
    names, connect = [], Folder.connect
    monkeypatch.setattr(Folder, "connect", lambda self, name: names.append(name) or connect(self, name))
    return names


@pytest.mark.parametrize("video", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("path", ["", "l.csv"])
def test_a_video_is_opened_once_and_again_only_when_it_changes(tmp_path, opened, video, path):
    write_files(tmp_path, {"l.csv": CLEAN.replace("a.mp4", video)})
    write_video(tmp_path / video, [paint(row, 0, 0) for row in range(20)], 10, FAST)
    for _ in range(2):
        reader_of(tmp_path / path)
        assert opened.count(video) == 1
    write_video(tmp_path / video, [paint(row, 0, 0) for row in range(40)], 20, FAST)
    assert_clips(reader_of(tmp_path / path), [("wave", 0, range(10, 30)), ("nod, twice", 0, range(24, 40))])


def test_a_terminal_shows_the_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    reader_of(write_files(tmp_path, LAYOUTS["csv"]))
    assert "Opening the videos" in terminal.getvalue()


@pytest.mark.parametrize("path", ["", "l.csv"])
def test_videos_that_come_and_go_are_noticed(tmp_path, path):
    write_files(tmp_path, {"a.mp4": 0, "l.csv": "video,text\na.mp4,wave\nb.mp4,nod"})
    assert list(reader_of(tmp_path / path).index.faults) == [1]
    for name in ("B.MP4", "b.mp4"):
        write_files(tmp_path, {name: 1})
        assert_clips(reader_of(tmp_path / path), WHOLE)
        (tmp_path / name).unlink()
        assert list(reader_of(tmp_path / path).index.faults) == [1]


@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_a_clip_that_was_cut_between_keyframes_starts_where_it_can(tmp_path, container):
    frames, encoding = (
        [paint(row, 0, 0) for row in range(20)],
        Encoding(keyframe_interval=12, options={"sc_threshold": "0"}),
    )
    write_video(source := tmp_path / ".whole.mp4", frames, 10, encoding)
    with av.open(str(source)) as whole, av.open(str(tmp_path / f"a.{container}"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux(video=0))[8:-1]:
            packet.stream = stream
            cut.mux(packet)
    assert_clips(reader_of(write_files(tmp_path, {"a.txt": "wave"})), [("wave", 0, range(12, 20))])


@pytest.mark.parametrize("files", [{"a.txt": "{}"}, {"l.csv": "video,text\na.mp4,{}"}])
def test_an_edited_caption_is_read_again(tmp_path, files):
    write_files(tmp_path, {"a.mp4": 0})
    for caption in ("wave", "point"):
        write_files(tmp_path, {name: text.format(caption) for name, text in files.items()})
        assert reader_of(tmp_path).index.texts_at(0, 0) == (caption,)


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path, {"far/a.mp4": 0, "far/a.txt": "wave", "in/b.mp4": 1, "in/b.txt": "nod"})
    for name, target in {"in/a.v1": "../far", "in/self": ".", "in/up": ".."}.items():
        os.symlink(target, tmp_path / name)  # noqa: PTH211
    assert_clips(reader_of(tmp_path / "in"), WHOLE)


def test_where_chooses_by_a_lists_columns(tmp_path, small_data, opened):
    write_files(tmp_path, {**CLIPS, "l.csv": "Video;Text;Motion Score\na.mp4;wave;0,2\nb.mp4;human;0,9"})
    data = small_data({"path": tmp_path, "where": {"motion_score": {"min": 0.5}}, "embodiment": "mecka_hands"})
    assert "b.mp4" in opened and "a.mp4" not in opened
    assert_episodes(data, [1], numbers=False)
    assert prompt_of(data, 1).count("human") == 2
    with pytest.raises(CotrainError, match="no episode 0"):
        data.sample(0, 0, 0)


SAMPLES = dict.fromkeys(
    ["sidecar", "cosmos_predict", "hf_videofolder", "videox_fun", "webdataset"],
    (("clip 0", range(49)), ("clip 1", range(90))),
) | {
    "cosmos3": [("from 0", range(200)), ("from 300", range(300, 600))],
    "epic_style": [("take plate", range(50, 225)), ("wash plate", range(200, 460))],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples(shared, small_data, name):
    path = shared / "sources/videos" / name
    for episode, (text, frames) in enumerate(SAMPLES[name]):  # one by one, as their rates differ
        data = small_data({"path": path, "episodes": [episode]}, video={"height": 96, "width": 160})
        index = data.stream.mixture.datasets[0].index
        assert (index.texts_at(0, 0), index.lengths[0]) == ((text,), len(frames))
        for start in (0, len(frames) - 13):
            batch = data.sample(0, episode, start)
            images = batch["images"][0].numpy()
            shown = (images[:, 12, 65::10].mean(-1) > 127) @ (1 << np.arange(10)[::-1])
            assert shown.tolist() == list(frames[start : start + 13 : 3])
            assert batch["frame_index"].flatten()[0] == start
            assert images[0, 36, [20, 140]].argmax(-1).tolist() == [0, 2]  # red, then blue


@pytest.mark.parametrize(("name", "count"), [("", 1), ("videos.txt", 1), ("videos_multi.txt", 2)])
def test_the_lists_of_finetrainers(shared, name, count):
    index = reader_of(shared / "sources/finetrainers" / name).index
    assert index.lengths.tolist() == [49] * count
    assert index.texts_at(count - 1, 0)[0].strip('"').startswith("A hiker standing")
