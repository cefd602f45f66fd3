import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.example.model import WorldActionModel
from cotrain.precompute import precompute_latents
from tests.stores.conftest import PICTURES, WORDS, entries_of
from tests.stream.launching import Job, free_port, torchrun


def test_the_example_model_trains_on_both_stores(cotrain, recipe_file, arm):
    recipe = recipe_file(arm, batch_size=2)
    dry = cotrain("precompute", "latents", recipe, "--encoder", PICTURES, "-o", "latents", "--dry-run")
    assert "The recipe has 10 windows (1 start in 8, with no augmentation). 10 are not yet in" in dry.err
    assert "will take 15.7 kB." in dry.err
    assert not Path("latents").exists()
    for kind, encoder in (("text", WORDS), ("latents", PICTURES)):
        run = cotrain("precompute", kind, recipe, "--encoder", encoder, "-o", kind)
        assert run.code == 0, run.err
        assert run.err.index("will take") < run.err.index(f"Encoding {kind}: 1 of")
        assert f"set precomputed.{kind}=" in run.out
    stores = ["precomputed.text=text", "precomputed.latents=latents"]
    assert "after 2 steps" in cotrain("fit", recipe, *stores, "--steps", 2).out
    assert cotrain("bench", recipe, *stores, "--samples", 16, "--json").json["workers"] == 0

    batch, model = next(CotrainStream(recipe, precomputed={"text": "text", "latents": "latents"})), WorldActionModel()
    for key in ("text_embedding", "latents"):
        assert model.losses(batch | {key: batch[key] * 2}) != model.losses(batch)


def test_two_ranks_that_are_killed_go_on_and_give_the_entries_of_one_run(recipe_file, arm, tmp_path):
    recipe = recipe_file(arm, video={"augment": True})
    whole = precompute_latents(recipe, PICTURES, tmp_path / "whole", every=4, augmentations=4, batch_size=2)
    command = [
        *("--nproc-per-node=2", "-m", "cotrain", "precompute", "latents", recipe, "-o", tmp_path / "store"),
        *("--encoder", "tests.stores.encoders:mortal", "--every=4", "--augmentations=4", "--batch-size=2"),
    ]
    with Job(*torchrun(free_port(), *command), ENCODER_NOTES=tmp_path, ENCODER_LIFE=7, ENCODER_PAUSE_S=0.3) as job:
        assert job.finish()[0] != 0
    assert 0 < (kept := len(entries_of(tmp_path / "store"))) < whole.entries
    with pytest.raises(CotrainError, match="left unfinished"):
        CotrainStream(recipe, precomputed={"latents": tmp_path / "store"})

    with Job(*torchrun(free_port(), *command), ENCODER_NOTES=tmp_path) as job:
        code, output = job.finish()
    assert code == 0, output
    batches = [int((tmp_path / rank).read_text()) for rank in "01"]
    assert min(batches) > 0
    assert sum(batches) == (whole.entries - kept) / 2
    torch.testing.assert_close(entries_of(tmp_path / "store"), entries_of(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--encoder", PICTURES], "No store is named"),
        (["-o", "store"], "No encoder is named"),
        (["-o", "..", "--encoder", PICTURES], "holds files, and is no store"),
        (["-o", "{dataset}/latents", "--encoder", PICTURES], "which cotrain never writes to"),
        (["-o", "store", "--encoder", "./absent"], "holds no config.json"),
        (["-o", "store", "--encoder", "absent:encoder"], "No module named 'absent'"),
        (["-o", "store", "--encoder", "tests.stores.encoders:seen"], "does not make an encoder"),
        (["-o", "store", "--encoder", "tests.stores.encoders:listing"], "returned list as 'latents'"),
        (["-o", "store", "--encoder", "tests.stores.encoders:infinite"], "NaN or infinity"),
        (["-o", "store", "--encoder", PICTURES, "--augmentations", 2], "would all be the same"),
        (["-o", "store", "--encoder", PICTURES, "--device", "abacus"], "The device abacus cannot be used"),
        (["-o", "store", "--encoder", PICTURES, "window.history=[-1]"], "`window.history` cannot be had"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(cotrain, recipe_file, arm, words, message):
    run = cotrain("precompute", "latents", recipe_file(arm), *(str(word).format(dataset=arm["path"]) for word in words))
    assert run.code == 1
    assert message in run.err
    assert not Path("store").exists()


class TestDamage:
    @pytest.fixture
    def recipe(self, arm, small_recipe, tmp_path):
        recipe = small_recipe(arm, precomputed={"latents": str(tmp_path / "store")}, batch_size=7)
        precompute_latents(recipe, PICTURES)
        return recipe

    @pytest.mark.parametrize("damage", ["cut", "flipped", "header"])
    def test_a_damaged_shard_ends_the_run_and_the_advice_mends_it(self, recipe, tmp_path, damage):
        expected = next(CotrainStream(recipe))
        for shard in (tmp_path / "store/shards").iterdir():
            content = shard.read_bytes()
            latents = safetensors.torch.load(content)["latents"].numpy().tobytes()
            flipped = content.replace(latents, latents[:-1][::-1] + latents[-1:])
            shard.write_bytes({"cut": content[:-1], "flipped": flipped, "header": b"\xff" * 16 + content[16:]}[damage])
        with pytest.raises(CotrainError, match=r"shards/\w+.safetensors: the file is cut or corrupt.*Delete it"):
            next(CotrainStream(recipe))
        shutil.rmtree(tmp_path / "store/shards")
        precompute_latents(recipe)
        torch.testing.assert_close(next(CotrainStream(recipe)), expected)

    def test_a_damaged_index_costs_only_time(self, recipe, tmp_path, caplog):
        expected = next(CotrainStream(recipe))
        next((tmp_path / "store/index").iterdir()).write_bytes(b"nonsense")
        torch.testing.assert_close(next(CotrainStream(recipe)), expected)
        assert "is damaged, so its shards" in caplog.text

    def test_the_wrong_store_is_named(self, recipe, tmp_path):
        with pytest.raises(CotrainError, match="is a store of latents, not of text"):
            CotrainStream(recipe, precomputed={"text": tmp_path / "store"})
        with pytest.raises(CotrainError, match=r"there is no store of text here\. Make it with"):
            CotrainStream(recipe, precomputed={"text": tmp_path / "absent"})
        manifest = tmp_path / "store/manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
        with pytest.raises(CotrainError, match="has version 3, and this cotrain reads up to 2"):
            CotrainStream(recipe)
