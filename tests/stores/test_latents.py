import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from cotrain import CotrainDataset, CotrainError, CotrainStream, register_transform
from cotrain.precompute import precompute_latents
from cotrain.testing import write_dataset
from tests.painted import FAST, painted_episode
from tests.reading.editing import edit_table
from tests.stores.conftest import PICTURES, entries_of

AUGMENTED = {"video": {"augment": True}, "batch_size": 4}
# Every fourth start of each span of the training episodes.
STARTS = {*((0, start) for start in (0, 4, 8, 12, 16, 25, 29)), *((1, start) for start in (0, 4, 8, 12, 16)), (2, 0)}


@pytest.fixture
def recipe(arm, small_recipe, tmp_path):
    """On a copy of the dataset, which a test may change."""
    entry = arm | {"path": shutil.copytree(arm["path"], tmp_path / "arm")}
    return small_recipe(entry, precomputed={"latents": str(tmp_path / "store")}, **AUGMENTED)


def samples_of(stream, count):
    batches = [next(stream) for _ in range(-(-count // stream.batch_size))]
    return {key: torch.cat([batch[key] for batch in batches])[:count] for key in batches[0]}


def windows_of(samples):
    return list(zip(samples["episode_index"].tolist(), samples["frame_index"][:, 0].tolist(), strict=True))


def videos_of(recipe, episode):
    return sorted(Path(recipe["datasets"][0]["path"]).rglob(f"episode_{episode:06}.mp4"))


@pytest.mark.parametrize("patch_size", [None, 2], ids=["Wan2.1", "Wan2.2"])
def test_latents_equal_a_live_wan_vaes(recipe, tmp_path, patch_size):
    diffusers = pytest.importorskip("diffusers", "0.35.0" if patch_size else None)  # the first with Wan2.2
    torch.manual_seed(0)
    newer = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True} if patch_size else {}
    mean, spread = [0.5, -1.0, 0.0, 2.0], [2.0, 0.5, 1.0, 3.0]
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=4, num_res_blocks=1, latents_mean=mean, latents_std=spread, **newer
    )
    vae.eval().save_pretrained(tmp_path / "vae")
    precompute_latents(recipe, tmp_path / "vae", every=16, batch_size=2)

    batch, live = next(CotrainStream(recipe)), CotrainStream(recipe | {"precomputed": {}})
    images = torch.cat([live.sample(0, *window)["images"] for window in windows_of(batch)])
    with torch.no_grad():
        expected = vae.encode(images.permute(0, 4, 1, 2, 3) / 127.5 - 1).latent_dist.mode()
    expected = (expected - torch.tensor(mean).view(4, 1, 1, 1)) / torch.tensor(spread).view(4, 1, 1, 1)
    assert expected.shape[1:3] == (4, 2)
    assert (expected[0] - expected[1]).abs().max() > 1e-2
    torch.testing.assert_close(batch["latents"], expected)

    with pytest.raises(CotrainError, match=r"takes 1 \+ 4n frames.*not 3 of"):
        precompute_latents(recipe | {"window": {"blocks": 1, "block_steps": 6}}, tmp_path / "vae", tmp_path / "other")


def test_a_pass_gives_each_stored_window_once_with_its_own_numbers_and_no_video(recipe):
    # The draws follow the video's bytes, and the strongest default jitter makes white paint read as black.
    recipe = recipe | {"video": recipe["video"] | {"jitter": {"brightness": 0.15, "contrast": 0.2}}}
    summary = precompute_latents(recipe, PICTURES, every=4, augmentations=3, batch_size=2)
    assert summary.entries == 3 * len(STARTS) + 2  # and the held-out episode's two
    live = CotrainStream(recipe | {"precomputed": {}})
    expected = {window: live.sample(0, *window) for window in STARTS}
    shutil.rmtree(Path(recipe["datasets"][0]["path"], "videos"))

    stream = CotrainStream(recipe, batch_size=1, num_workers="auto", passes_per_epoch=1)
    assert stream.batches_per_epoch == 3 * len(STARTS)
    first, second = (samples_of(stream, stream.batches_per_epoch) for _ in range(2))
    assert stream.passes == {"arm": 2.0}
    assert windows_of(first) != windows_of(second)
    entries = entries_of(recipe["precomputed"]["latents"]).values()
    stored = Counter(one["latents"].numpy().tobytes() for one in entries if one["latents.paint"][0, 0, 1] != 3)
    assert len(stored) > 2 * len(STARTS)  # some jitters leave black and white as they are
    for samples in (first, second):
        assert Counter(windows_of(samples)) == dict.fromkeys(STARTS, 3)
        assert Counter(one.numpy().tobytes() for one in samples["latents"]) == stored
        assert samples["latents.first"].dtype == torch.bfloat16
        assert torch.equal(samples["latents.paint"][..., 0], samples["frame_index"])
        assert (samples["latents.paint"][..., 1] == samples["episode_index"][:, None]).all()
    assert first.keys() ^ expected[0, 0].keys() == {"images", "latents", "latents.first", "latents.paint"}
    for row, window in enumerate(windows_of(first)):
        for key in expected[window].keys() - {"images", "position"}:
            assert torch.equal(first[key][row], expected[window][key][0]), key

    [loader] = stream.validation_loaders()
    assert [batch["latents.paint"][0, 0, :2].tolist() for batch in loader] == [[0, 3], [12, 3]]
    dataset = pickle.loads(pickle.dumps(CotrainDataset(recipe)))
    assert set(windows_of(dataset.collator()([dataset[index] for index in range(len(dataset))]))) == STARTS


def test_a_run_resumes_exactly_on_other_ranks(recipe):
    precompute_latents(recipe, PICTURES, every=4, augmentations=2)
    next(stream := CotrainStream(recipe))
    state, expected = stream.state_dict(), samples_of(stream, 4)
    halves = []
    for rank in range(2):
        (resumed := CotrainStream(recipe, rank=rank, world_size=2, batch_size=2)).load_state_dict(state)
        halves.append(next(resumed))
    torch.testing.assert_close({key: torch.cat([half[key] for half in halves]) for key in expected}, expected)
    torch.testing.assert_close(stream.sample_at(range(4, 8)), expected, rtol=0, atol=0)

    with pytest.raises(CotrainError, match=r"another stream.*\n  precomputed.latents.every: 4 -> null"):
        CotrainStream(recipe | {"precomputed": {}}).load_state_dict(state)
    precompute_latents(recipe, augmentations=3)
    with pytest.raises(CotrainError, match=r"precomputed.latents.augmentations: 2 -> 3"):
        CotrainStream(recipe).load_state_dict(state)


def test_a_filler_has_zeros(recipe):
    precompute_latents(recipe, PICTURES)
    [[batch]] = CotrainStream(recipe, rank=2, world_size=3).validation_loaders()
    assert batch["position"].tolist() == [-1]
    assert batch["latents"].shape == (1, 3, 2, 6, 8)
    assert not batch["latents"].any()
    assert not batch["frame_mask"].any()


def test_only_what_is_new_is_encoded_whatever_the_workers(recipe, seen, tmp_path):
    first = precompute_latents(recipe, PICTURES, every=8, augmentations=1)
    seen.clear()
    second = precompute_latents(recipe | {"num_workers": 1}, every=4, augmentations=2)
    assert second.new_entries == second.entries - first.entries == len(seen) - 1
    assert precompute_latents(recipe).new_entries == 0
    whole = precompute_latents(recipe, PICTURES, tmp_path / "whole", every=4, augmentations=2, batch_size=3)
    torch.testing.assert_close(
        entries_of(tmp_path / "store"), entries := entries_of(tmp_path / "whole"), rtol=0, atol=0
    )
    assert sum(tensor.nbytes for entry in entries.values() for tensor in entry.values()) == whole.new_bytes


def test_a_stale_store_names_what_differs(recipe, monkeypatch):
    precompute_latents(recipe, PICTURES)
    entry = recipe["datasets"][0]
    flipped = entry["embodiment"] | {"views": [{"name": "front", "flip": "vertical"}, {"name": "side"}]}
    changes = {
        r"another window \(.*\n  window.frame_stride: 3 -> 2": {"window": {"frame_stride": 2}},
        r"another window of arm.*\n  window.rows a step: 1.0 -> 2.0": {"datasets": [entry | {"frame_stride": 6}]},
        r"other pictures \(.*\n  video.height: 48 -> 32": {"video": {"height": 32}},
        r"other pictures of arm.*\n  views: .*vertical": {"datasets": [entry | {"embodiment": flipped}]},
        "another encoder": {"precomputed": {"latents_encoder": "my_model:vae"}},
        r"no dataset by the `name` other, only arm": {"datasets": [entry | {"name": "other"}]},
        r"lacks 1 of the 10 windows of arm, such as start 8 of episode 3": {
            "datasets": [entry | {"validation_episodes": []}]
        },
        r"`window.goal` cannot be had": {"window": {"goal": "last"}},
    }
    for message, change in changes.items():
        with pytest.raises(CotrainError, match=message):
            CotrainStream(recipe, **change)
    with pytest.raises(CotrainError, match=r"other pictures.*\n.*\nUndo the change, or .* new folder"):
        precompute_latents(recipe | {"video": recipe["video"] | {"height": 32}})
    monkeypatch.setenv("ENCODER_GAIN", "1.1")
    with pytest.raises(CotrainError, match=r"another encoder.*\n.*latents: the same input .* differs by 10%"):
        precompute_latents(recipe)
    monkeypatch.setenv("ENCODER_WEIGHTS", "v2")
    with pytest.raises(CotrainError, match=r"another encoder.*\n.*weights v1.* -> .*weights v2"):
        precompute_latents(recipe)


def test_the_jitter_counts_only_with_augmentations(recipe):
    precompute_latents(recipe | {"video": recipe["video"] | {"augment": False}}, PICTURES)
    CotrainStream(recipe, video={"jitter": {"hue": 0}})
    precompute_latents(recipe, augmentations=2)
    with pytest.raises(CotrainError, match=r"other pictures \(.*\n  video.jitter.hue: 0.08 -> 0.0"):
        CotrainStream(recipe, video={"jitter": {"hue": 0}})


def test_without_videos_renumbered_episodes_are_noticed(small_recipe, tmp_path):
    def recipe_of(folder, numbers):
        root = write_dataset(tmp_path / folder / "arm", [painted_episode(one, 20) for one in numbers], encoding=FAST)
        return small_recipe(root, precomputed={"latents": tmp_path / "store"})

    precompute_latents(recipe_of("before", (0, 1, 2)), PICTURES)
    recipe = recipe_of("after", (1, 2))
    shutil.rmtree(tmp_path / "after/arm/videos")
    with pytest.raises(CotrainError, match=r"videos of arm are gone, and the numbers .* episode\(s\) 0, 1\. Restore"):
        CotrainStream(recipe)


def test_a_dataset_may_move_but_a_changed_video_is_encoded_again(recipe, tmp_path):
    precompute_latents(recipe, PICTURES, every=4)
    moved = shutil.copytree(tmp_path / "arm", tmp_path / "elsewhere" / "arm", copy_function=shutil.copyfile)
    recipe["datasets"][0]["path"] = str(moved)
    CotrainStream(recipe)

    other = write_dataset(tmp_path / "other", [painted_episode(77, 30)], encoding=FAST)
    shutil.copyfile(next(other.rglob("*.mp4")), videos_of(recipe, 1)[0])
    with pytest.raises(CotrainError, match=r"stale: the videos of arm have changed, in episode\(s\) 1\. Run"):
        CotrainStream(recipe)
    assert precompute_latents(recipe).new_entries == 5
    samples = samples_of(CotrainStream(recipe), len(STARTS))
    assert samples["latents.paint"][samples["episode_index"] == 1, 0, 1].tolist() == [77] * 5


def test_a_bad_videos_windows_are_replaced_until_it_is_mended(recipe, caplog):
    sound = (video := videos_of(recipe, 1)[0]).read_bytes()
    video.write_bytes(sound[:100])
    precompute_latents(recipe, PICTURES, every=4)
    assert "arm, episode 1: skipping bad samples" in caplog.text
    stream = CotrainStream(recipe, batch_size=1)
    assert 1 not in samples_of(stream, len(STARTS))["episode_index"]
    assert stream.metrics.skips == 5

    video.write_bytes(sound)
    assert precompute_latents(recipe).new_entries == 5
    assert set(windows_of(samples_of(CotrainStream(recipe), len(STARTS)))) == STARTS


def test_new_windows_of_videos_that_are_gone_are_not_stored_as_bad(recipe, tmp_path):
    precompute_latents(recipe, PICTURES, every=8)
    for video in videos_of(recipe, 1):
        video.rename(video.with_suffix(".away"))
    with pytest.raises(CotrainError, match=r"missing\. New windows need their videos"):
        precompute_latents(recipe, every=4)
    for video in (tmp_path / "arm").rglob("*.away"):
        video.rename(video.with_suffix(".mp4"))
    precompute_latents(recipe)
    assert all(entries_of(tmp_path / "store").values())


def test_dropped_views_keep_their_mask(recipe):
    views = [{"name": "front", "exterior": True}, {"name": "side"}]
    recipe["datasets"][0]["embodiment"] |= {"views": views, "layout": "grid"}
    recipe["video"] |= {"exterior_dropout": 0.5, "augment": False}
    precompute_latents(recipe, PICTURES, augmentations=2)
    samples = samples_of(CotrainStream(recipe), 16)
    is_lit = samples["latents"][..., :3, :4].flatten(1).any(dim=1) | (samples["latents.paint"].flatten(1) > 0).any(
        dim=1
    )
    assert torch.equal(samples["view_mask"][:, 0], is_lit)
    assert np.ptp(is_lit.int().numpy()) == 1


def test_a_transform_that_wants_pictures_is_told_why_there_are_none(recipe):
    register_transform("darker")(lambda sample, rng: sample | {"images": sample["images"] // 2})
    precompute_latents(recipe, PICTURES)
    with pytest.raises(CotrainError, match="'darker' asks for `images`"):
        next(CotrainStream(recipe, transforms=["darker"]))


def test_a_store_in_a_bucket_gives_the_same_samples(recipe, s3):
    remote = recipe | {"precomputed": {"latents": f"{s3.bucket()}/store"}}
    for keys in (recipe, remote):
        precompute_latents(keys, PICTURES, every=4)
    expected, found = (samples_of(CotrainStream(keys), 16) for keys in (recipe, remote))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("edited", ["one byte of a large video", "the table's times"])
def test_an_edit_in_place_makes_latents_stale(recipe, edited):
    video = videos_of(recipe, 1)[0]
    padding = 4 << 20
    video.write_bytes(video.read_bytes() + padding.to_bytes(4) + b"free" + bytes(padding - 8))
    precompute_latents(recipe, PICTURES, every=4)
    if edited == "the table's times":
        [table] = video.parents[3].glob("data/*/episode_000001.parquet")
        edit_table(table, {"timestamp": np.arange(pq.read_metadata(table).num_rows) / 7})
    else:
        with video.open("r+b") as file:
            file.seek(100_000)
            file.write(b"x")
    with pytest.raises(CotrainError, match=r"have changed, in episode\(s\) 1\."):
        CotrainStream(recipe)
