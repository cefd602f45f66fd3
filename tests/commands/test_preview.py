import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from cotrain import CotrainStream
from cotrain.testing import write_dataset
from tests.painted import FAST, grid_views, painted_dataset, painted_episode, read_paint

MARKUP = "<script>document.title = 'ran'</script><img src=x onerror=alert(1)>"
NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=NO_BACKGROUND_TRAFFIC)


@pytest.mark.parametrize("width", [1400, 360])
def test_the_page_plays_and_keeps_text_as_text(cotrain, browser, tmp_path, recipe_file, width):
    odd = write_dataset(tmp_path / "<b>odd", [painted_episode(0, 7, 3, MARKUP)], encoding=FAST, robot_type=MARKUP)
    cotrain("preview", recipe_file(painted_dataset(tmp_path / "plain"), {"path": odd, "weight": 3}), "--clips", 2)

    page, problems, requests = browser.new_page(viewport={"width": width, "height": 4000}), [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := Path("look.html").resolve().as_uri())
    videos = page.locator("video").all()
    assert len(videos) == 4
    for video in videos:
        has_played = "v => new Promise(done => { v.ontimeupdate = () => v.currentTime > 0 && done(v.videoWidth); v.onerror = () => done(0); v.play().catch(() => done(0)); })"  # noqa: E501
        assert video.evaluate(has_played) == 64

    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.locator("script, img, b").count() == 0
    assert MARKUP in page.locator(".prompt").last.inner_text()
    assert page.locator(".slot").all_inner_texts()[-4:] == ["front", "side", "wrist", "unused"]
    assert all(
        text in page.inner_text("body")
        for text in ("75.0%", "<b>odd, episode 0, rows 0 to 6", "2 padded frames", "% clamped")
    )
    assert page.locator("article").last.locator(".trace").count() == 4
    assert page.locator("article").last.locator("rect").count() == 5  # the masked steps
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_position_shows_that_training_sample(cotrain, tmp_path, recipe_file, small_data):
    root = painted_dataset(tmp_path / "data", cameras=2)
    assert cotrain("preview", recipe_file(root, global_batch_size=3), "--position", 1234, "-o", "x.mp4").code == 0
    with av.open("x.mp4") as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    batch = small_data(root, global_batch_size=3).sample_at(1234)
    expected = [[frame, int(batch["episode_index"]), 1] for frame in batch["frame_index"][0].tolist()]
    assert read_paint(grid_views(frames)[1]).tolist() == expected


def test_a_contact_sheet_has_a_row_for_each_clip(cotrain, tmp_path, recipe_file):
    path = recipe_file(painted_dataset(tmp_path / "data"), video={"height": 45, "width": 63})
    for clips in (1, 5):
        cotrain("preview", path, "--clips", clips, "-o", f"{clips}.png")
    assert Image.open("5.png").height == 5 * Image.open("1.png").height  # though there are three episodes


def test_without_a_tokenizer_it_warns_and_goes_on(cotrain, tmp_path, recipe_file):
    run = cotrain("preview", recipe_file(painted_dataset(tmp_path / "data")), "tokenizer=./missing")
    assert (run.code, "without token counts" in run.err) == (0, True)
    assert "512 tokens" not in Path("look.html").read_text(encoding="utf-8")


def test_a_checkpoint_shows_the_very_samples_of_its_run(cotrain, tmp_path, recipe_file):
    path = recipe_file(*(painted_dataset(tmp_path / name, version="v3.0") for name in ("first", "second")))
    stream = CotrainStream(path)
    stream.set_weights({"first": 0})
    Path("state.json").write_text(json.dumps(stream.state_dict()))
    words = ("preview", path, "--position", "4:7", "--position", 9)
    assert cotrain(*words, "--checkpoint", "state.json").code == 0
    page, batch = Path("look.html").read_text(), stream.sample_at([4, 5, 6, 9])
    for position, episode, rows in zip(batch["position"], batch["episode_index"], batch["frame_index"], strict=True):
        assert f"second, episode {episode}, rows {rows[0]} to {rows[-1]}, position {position}" in page
        assert f"file-000.mp4, {(40 * episode + rows[0]) / 15:.2f} to {(40 * episode + rows[-1]) / 15:.2f} s" in page
    assert ">action[3]</span>" in page

    cotrain(*words)
    assert "first, episode" in Path("look.html").read_text()
    assert "seed: 42 -> 1" in cotrain(*words, "--checkpoint", "state.json", "seed=1").err
    assert cotrain("preview", path, "--position", "0:99999999").code == 2
