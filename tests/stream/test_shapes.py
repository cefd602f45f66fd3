"""Batching by shape: one shape on all ranks, with the shares, passes and resume of the mixed stream."""

import json
from collections import Counter
from itertools import islice
from signal import SIGKILL

import numpy as np
import pytest
import torch

from cotrain import CotrainDataModule, CotrainDataset, CotrainError, CotrainStream, CotrainTrainer, Processor
from cotrain.example.fit import fit
from cotrain.precompute import precompute_latents
from cotrain.tools.check.run import check
from tests.painted import RAW, SMALL, paint, painted_dataset, read_paint
from tests.stores.conftest import PICTURES
from tests.stream.damage import cut, video_of
from tests.stream.hf_recording import Model, arguments
from tests.stream.recording import Recorder, digests, trainer_with
from tests.stream.test_processes import fit_job, reports

VIEW = {"height": 24, "width": 32}
LENGTHS = {"arm": (40, 9, 16, 30, 5), "hand": (25, 14, 33), "long": (60, 21)}


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    roots = {name: painted_dataset(folder / name, lengths, 1 + (name == "arm")) for name, lengths in LENGTHS.items()}
    return [{"path": str(root), "embodiment": RAW | {"name": name}} for name, root in roots.items()]


@pytest.fixture(scope="module")
def recipe(entries, tokenizer):
    arm, hand, long = entries
    datasets = [arm | {"weight": 3}, hand | {"video": VIEW}, long | {"video": VIEW, "window": {"blocks": 3}}]
    return SMALL | {"datasets": datasets, "tokenizer": tokenizer, "batching": "by_shape", "batch_size": 2}


def shape(batch):
    return *batch["images"].shape[2:4], batch["state"].shape[1]


def taken(stream, batches):
    return [one for batch in islice(stream, batches) for one in digests(batch)]


@pytest.mark.parametrize("seed", range(12))
def test_shapes_shares_and_passes(entries, tokenizer, seed):
    rng = np.random.default_rng(seed)
    weights, ranks, size = rng.uniform(0.2, 3, 3), int(rng.choice([1, 2, 3, 8])), int(rng.integers(1, 5))
    datasets = [
        entry
        | {
            "weight": weight,
            "video": {"height": 24 * int(rng.integers(1, 3)), "width": 32},
            "window": {"blocks": int(rng.integers(1, 5))},
        }
        for entry, weight in zip(entries, weights.tolist(), strict=True)
    ]
    datasets[0]["keep_ranges"] = {0: [[0, 4], [20, 38]], 1: [[2, 9]], 2: [[0, 16]]}
    window = SMALL["window"] | {"min_blocks": [None, 1, 0][seed % 3]}
    keys = SMALL | {
        "datasets": datasets,
        "tokenizer": tokenizer,
        "window": window,
        "batching": "by_shape",
        "batch_size": size,
        "seed": seed,
    }
    batches = [list(islice(CotrainStream(keys, rank=rank, world_size=ranks), 6)) for rank in range(ranks)]
    for step in zip(*batches, strict=True):
        assert len(set(map(shape, step))) == 1
        assert all(batch["state_mask"].any(dim=2).all() for batch in step)

    mixture, run = CotrainStream(keys).mixture, ranks * size
    sampler = mixture.sampler().for_batches(0, run)
    indices = [sampler[position] for position in range(10_000)]
    shapes = list(map(mixture.shape_of, indices))
    assert all(len(set(shapes[first : first + run])) == 1 for first in range(0, 10_000, run))
    counts = np.bincount([index.dataset for index in indices])
    np.testing.assert_allclose(counts / 10_000, weights / weights.sum(), atol=0.01)
    assert sampler.taken(10_000) == counts.tolist()
    for number, starts in enumerate(mixture.training_starts):
        groups = [group for group in mixture.groups if group.dataset == number]
        assert sum(group.starts.steps for group in groups) == starts.steps
        seen = set()
        for group in groups:
            own = [index[1:3] for index, its in zip(indices, shapes, strict=True) if (index.dataset, its) == group[:2]]
            seen |= set(own[: group.starts.steps])
        assert seen == {tuple(window[:2]) for window in starts.windows().tolist()}


def test_a_sample_is_the_mixed_one_without_its_padding(entries, small_recipe):
    keys = small_recipe(
        entries[0], window={"blocks": 4, "history": [-1], "goal": "last"}, extras=["timestamp", "raw_state"]
    )
    mixed, short = (CotrainStream(keys, batching=way).sample(0, 2, 3) for way in ("mixed", "by_shape"))
    assert (short["images"].shape[1], short["action"].shape[1]) == (7, 18)
    assert short["action_mask"].sum() == mixed["action_mask"].sum()
    for key, value in short.items():
        assert value.equal(mixed[key][:, : value.shape[1]] if value.ndim > 1 else mixed[key]), key


def test_a_step_with_accumulation_mixes_shapes(recipe):
    shapes = [shape(batch)[:2] for batch in islice(CotrainStream(recipe), 120)]
    assert all(len(set(shapes[first : first + 6])) == 2 for first in range(0, 120, 6))


def test_a_schedule_is_followed_within_a_shape(recipe):
    arm, hand, long = recipe["datasets"]
    datasets = [arm, hand | {"schedule": {0: 2, 3000: 0}}, long | {"window": None, "schedule": {0: 0, 3000: 2}}]
    mixture = CotrainStream(recipe, datasets=datasets).mixture
    sampler = mixture.sampler().for_batches(0, 4)
    for first, expected in ((0, [0.6, 1 / 3, 1 / 15]), (2000, [0.6, 1 / 15, 1 / 3]), (3000, [0.6, 0, 0.4])):
        counts = np.bincount([sampler[position].dataset for position in range(first, first + 1000)])
        np.testing.assert_allclose(counts / 1000, expected, atol=0.025)


def test_weights_workers_positions_and_resuming(recipe):
    with CotrainStream(recipe, num_workers=1, batch_size=4) as stream:
        early = list(islice(stream, 5))
        stream.set_weights({"arm": 0})
        later = list(islice(stream, 3))
        state, rest = json.loads(json.dumps(stream.state_dict())), taken(stream, 6)
    assert not any((batch["dataset_index"] == 0).any() for batch in later)
    resumed = CotrainStream(recipe, state=state)
    assert all(digests(resumed.sample_at(batch["position"])) == digests(batch) for batch in early + later)
    assert taken(resumed, 12) == rest
    with pytest.raises(CotrainError, match="have the shapes"):
        resumed.sample_at(range(20))


def test_a_batch_that_does_not_divide_the_runs_repeats_and_skips_no_window(recipe):
    keys = recipe | {"datasets": recipe["datasets"][:1], "window": SMALL["window"] | {"min_blocks": 0}}
    first = CotrainStream(keys, batch_size=4)
    batches = list(islice(first, 9))
    second = CotrainStream(keys, batch_size=3, state=first.state_dict())
    assert second.passes == first.passes
    batches += islice(second, 40)
    for group in first.mixture.groups:
        own = [
            pair
            for one in batches
            if shape(one) == group.shape
            for pair in zip(one["episode_index"].tolist(), one["frame_index"][:, 0].tolist(), strict=True)
        ]
        assert len(set(own[: group.starts.steps])) == group.starts.count


def test_a_run_killed_on_two_ranks_resumes_on_one(recipe, tmp_path):
    flags = {"max_steps": 8, "accumulate_grad_batches": 2}
    code, output = fit_job(tmp_path, name="killed", recipe=recipe, flags=flags | {"devices": 2}, signal=[SIGKILL, 5])
    assert code == -SIGKILL, output
    whole = taken(CotrainStream(recipe, batch_size=4), 16)
    assert sum(len(step) for rank in reports(tmp_path, "killed") for step in rank["steps"].values()) == 40
    model = Recorder()
    trainer = trainer_with(max_steps=8, accumulate_grad_batches=4)
    trainer.fit(model, datamodule=CotrainDataModule(recipe), ckpt_path=tmp_path / "killed/step=4.ckpt")
    assert [one for step in model.steps.values() for one in step] == whole[32:]


def test_the_transformers_trainer(recipe, tmp_path):
    model = Model()
    CotrainTrainer(model, arguments(tmp_path, max_steps=4, per_device_train_batch_size=2), recipe=recipe).train()
    assert model.samples == taken(CotrainStream(recipe), len(model.samples) // 2) != []


@pytest.mark.parametrize("has_store", [False, True])
def test_bad_windows_validation_and_latents_keep_the_shape(tmp_path, recipe, has_store):
    arm = painted_dataset(tmp_path / "arm", (40, 40, 9, 10, 20, 5))
    cut(video_of(arm, 3))
    entry = {"path": str(arm), "embodiment": RAW, "validation_episodes": [4, 5]}
    keys = recipe | {"datasets": [entry, recipe["datasets"][2]], "on_error": {"max_skip_fraction": 1}}
    if has_store:
        precompute_latents(keys, PICTURES, tmp_path / "store", every=2, batch_size=3)
        keys["precomputed"] = {"latents": str(tmp_path / "store")}
    streams = [CotrainStream(keys, rank=rank, world_size=2) for rank in range(2)]
    key = "latents" if has_store else "images"
    for loaders in ([islice(one, 40) for one in streams], [one.validation_loaders()[0] for one in streams]):
        pairs = [
            [(batch[key].shape[1:], batch["state"].shape[1]) for batch in step] for step in zip(*loaders, strict=True)
        ]
        assert all(one == other for one, other in pairs)
        assert len({one for one, _ in pairs}) == len({one[0] for one, _ in pairs}) > 1
    assert sum(one.metrics.skips for one in streams)
    if has_store:
        with pytest.raises(CotrainError, match="batching"):
            CotrainStream(keys | {"datasets": [entry], "batching": "mixed"})


def test_the_example_model_and_each_datasets_processor(recipe, tmp_path):
    datasets = [entry | {"validation_episodes": [1]} for entry in recipe["datasets"]]
    data = CotrainDataModule(recipe, datasets=datasets, batches_per_epoch=6)
    outcome = fit(data, steps=6, folder=tmp_path)
    assert "24x32 with 3 block(s)" in repr(data)
    processor = Processor.from_checkpoint(outcome.checkpoint, "long")
    inputs = processor.encode(
        {
            "observation.images.front": paint(7, 1, 0),
            "observation.state": data.sample(2)["state"][0, 0, : processor.robot.column_widths["observation.state"]],
        }
    )
    assert (read_paint(inputs["images"][0].numpy()).tolist(), processor.window.blocks) == ([[7, 1, 0]], 3)

    plain = [{key: entry[key] for key in ("path", "embodiment")} for entry in datasets]
    tuned = CotrainStream({"datasets": plain}, fine_tune_from=outcome.checkpoint)
    assert [shape(tuned.sample(dataset)) for dataset in range(3)] == [(48, 64, 2), (24, 32, 2), (24, 32, 3)]


def test_refusals(recipe):
    with pytest.raises(CotrainError, match="set `batching: by_shape`"):
        CotrainStream(recipe, batching="mixed")
    with pytest.raises(CotrainError, match="needs cotrain to make the batches"):
        CotrainDataset(recipe)


def test_check_counts_what_is_wasted(tmp_path, small_recipe):
    root = painted_dataset(tmp_path, (19, 19), cameras=3)

    def waste(layout, **keys):
        recipe = CotrainStream(small_recipe({"path": root, "embodiment": RAW | {"layout": layout}}, **keys)).recipe
        return Counter({kind: round(share, 3) for kind, share in check(recipe, deep=False, workers=0).waste.items()})

    assert waste("grid") == Counter(black=0.25)
    assert waste("wrist_wide", video={"height": 96, "width": 128}) == Counter(doubled=0.25, upscaled=0.562)
    row = {"video": {"height": 24, "width": 96}}
    assert waste("row", **row) == Counter()
    stream = CotrainStream(small_recipe({"path": root}, window={"blocks": 6}))
    real = torch.cat([batch["frame_mask"] for batch in islice(stream, 380)]).float().mean().item()
    padded = [waste("row", **row, window={"blocks": 6}, batching=way)["padded"] for way in ("mixed", "by_shape")]
    assert padded[0] == pytest.approx(1 - real, abs=0.01)
    assert padded[1] < padded[0] / 2


def test_an_added_dataset_leaves_the_others_progress(recipe):
    first = CotrainStream(recipe, datasets=recipe["datasets"][:2], batch_size=8)
    list(islice(first, 7))
    datasets = [*recipe["datasets"][:2], recipe["datasets"][2] | {"weight": 0}]
    second = CotrainStream(recipe, datasets=datasets, allow_changed_resume=True, state=first.state_dict())
    assert second.passes == first.passes | {"long": 0}
    assert second.state_dict()["progress"]["taken_by_blocks"][:2] == first.state_dict()["progress"]["taken_by_blocks"]


def test_fine_tuning_keeps_the_shapes_of_inferred_robots(recipe, tmp_path):
    inferred = [
        {key: value for key, value in entry.items() if key != "embodiment"} for entry in recipe["datasets"][::2]
    ]
    (state := tmp_path / "state.json").write_text(json.dumps(CotrainStream(recipe, datasets=inferred).state_dict()))
    for keys in (recipe | {"datasets": inferred}, {"datasets": [entry["path"] for entry in inferred]}):
        tuned = CotrainStream(keys, fine_tune_from=state)
        assert [shape(tuned.sample(dataset)) for dataset in range(2)] == [(48, 64, 2), (24, 32, 3)]
    with pytest.raises(CotrainError, match="canvas or number of blocks"):
        CotrainStream(recipe, datasets=[inferred[1] | {"window": {"blocks": 1}}], fine_tune_from=state)
