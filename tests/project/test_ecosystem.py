import inspect
import json

import hydra
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from cotrain import CotrainDataModule
from cotrain.example.model import WorldActionModel
from cotrain.recipe.mixture import Mixture
from tests.painted import RAW, painted_dataset


def test_every_recipe_key_is_an_argument():
    assert inspect.signature(CotrainDataModule).parameters.keys() - {
        "recipe",
        "sampling",
        "visit_memory_mb",
    } == Mixture.model_fields.keys() - {"version"}


def test_under_lightning_cli(tmp_path, small_recipe, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    (tmp_path / "mix.yaml").write_text(json.dumps(small_recipe(painted_dataset(tmp_path / "data"))))
    data = ["--data.recipe=mix.yaml", "--data.batch_size=3", "--data.num_workers=1", '--data.video={"height": 32}']
    trainer = ["--trainer.max_steps=2", "--trainer.accelerator=cpu", "--trainer.callbacks+=cotrain.MixtureMonitor"]
    cli = LightningCLI(
        WorldActionModel, CotrainDataModule, args=["fit", *data, *trainer], seed_everything_default=False
    )
    assert cli.datamodule.position == 6
    assert cli.datamodule.sample()["images"].shape == (1, 5, 32, 64, 3)
    assert (
        torch.load(cli.trainer.checkpoint_callback.best_model_path, weights_only=True)["CotrainDataModule"]["position"]
        == 6
    )


def test_from_a_hydra_target(tmp_path, small_recipe, small_data):
    entry = {"path": painted_dataset(tmp_path), "embodiment": RAW}
    config = OmegaConf.create({"_target_": "cotrain.CotrainDataModule", **small_recipe(entry)})
    torch.testing.assert_close(
        hydra.utils.instantiate(config).sample_at(range(4)), small_data(entry).sample_at(range(4))
    )


def test_it_prints_as_a_table_and_the_library_prints_nothing(tmp_path, small_recipe, capfd):
    entries = [{"path": painted_dataset(tmp_path / "cubes"), "weight": 3}, painted_dataset(tmp_path / "cups", [5])]
    data = CotrainDataModule(small_recipe(*entries))
    assert str(data).splitlines()[2].split() == [str(tmp_path / "cubes"), "inferred", "3"]
    next(iter(data.train_dataloader()))
    heading, cubes, _ = (line.split() for line in str(data).splitlines()[1:])
    assert (cubes[0], cubes[heading.index("share")], cubes[heading.index("episodes")]) == ("cubes", "75.0%", "3")
    assert capfd.readouterr().out == ""
