"""The manual's examples run, and every recipe in it and in configs/ is valid."""

import json
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from types import ModuleType

import jsonschema
import pytest
import yaml
from lightning.pytorch import Trainer

from cotrain import CotrainDataModule
from cotrain.cli.main import main
from cotrain.example.model import WorldActionModel
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.loading import CONFIGS, load_embodiment, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.testing import Episode, write_dataset
from scripts.reference import generated_files
from tests.painted import FAST, painted_episode

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CANVAS = ["video.height=32", "video.width=48"]
SMALLER = {
    "fit": [*CANVAS, "--steps=2", "statistics.allow_mismatch=true"],
    "preview": CANVAS,
    "demo": ["--steps=2", "--trials=1", "num_workers=0"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


def droid_like(root):
    episodes = []
    for number in range(6):
        painted = painted_episode(number, 120, cameras=3)
        cameras = [f"observation.images.{view.name}" for view in load_embodiment("oxe_droid").views]
        wave = painted.columns["action"][:, 2:3]
        columns = {"observation.state": wave * range(1, 15), "action": wave * range(1, 29)}
        episodes.append(Episode(dict(zip(cameras, painted.videos.values(), strict=True)), columns, painted.tasks))
    return write_dataset(root, episodes, encoding=FAST)


@pytest.fixture(scope="module")
def givens(tmp_path_factory, tokenizer):
    """What the examples take for granted: a dataset, `mix.yaml`, `last.ckpt`, and a folder in place of UMT5."""
    with chdir(folder := tmp_path_factory.mktemp("reader")):
        Path("google").mkdir()
        Path("google/umt5-xxl").symlink_to(tokenizer)
        droid_like(folder / "data/droid")
        Path("data/my_robot").symlink_to("droid")
        entry = {"path": "data/droid", "embodiment": "oxe_droid", "validation_episodes": [5]}
        small = {"video": {"height": 32, "width": 48}, "batches_per_epoch": 4, "num_workers": 0}
        Path("mix.yaml").write_text(json.dumps({"datasets": [entry], **small}))
        trainer = Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(WorldActionModel(), datamodule=CotrainDataModule("mix.yaml"))
        trainer.save_checkpoint("last.ckpt")
    return folder


@pytest.fixture
def readers_folder(givens, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(givens, tmp_path / "here", symlinks=True))


def run_commands(block):
    for line in block.splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "cotrain":
            with pytest.raises(SystemExit) as stopped:
                main([*words, *SMALLER.get(words[0], [])])
            assert stopped.value.code == 0, line


@pages_with("(?:python|sh)")
def test_examples_and_commands_run(page, readers_folder, monkeypatch):
    monkeypatch.setattr("cotrain.cli.main.show_logs", lambda: None)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    (names := vars(module))["model"] = WorldActionModel()
    for language, block in blocks(page, "(python|sh)"):
        if language == "sh":
            run_commands(block)
        else:
            exec(compile(block.replace("steps=300", "steps=3"), page.name, "exec"), names)


def validate(keys):
    kind = "mixture" if "datasets" in keys else "embodiment"
    jsonschema.validate(json.loads(json.dumps(keys)), json.loads((CONFIGS / f"schemas/{kind}.schema.json").read_text()))
    return kind


@pages_with("yaml")
def test_recipes_in_the_manual_are_valid(page):
    for keys in map(yaml.safe_load, blocks(page, "yaml")):
        (Mixture if validate(keys) == "mixture" else Embodiment).model_validate(keys)


@pytest.mark.parametrize(
    "path", sorted([*CONFIGS.glob("embodiments/*.yaml"), *CONFIGS.glob("mixtures/*.yaml")]), ids=lambda path: path.name
)
def test_shipped_recipes_are_valid(path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    kind = validate(yaml.safe_load(path.read_text(encoding="utf-8")))
    assert path.parent.name == f"{kind}s"
    (load_mixture if kind == "mixture" else load_embodiment)(path)


def test_the_schemas_and_the_reference_are_those_of_the_models():
    def content(path, text):
        """Pydantic's versions differ in writing 1 or 1.0, and in saying that any key is allowed."""
        return json.loads(text.replace('"additionalProperties": true,', "")) if path.suffix == ".json" else text

    files = generated_files().items()
    stale = [
        path.name for path, text in files if content(path, path.read_text(encoding="utf-8")) != content(path, text)
    ]
    assert stale == [], "run scripts/reference.py"


def test_the_schema_refuses_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        validate({"datasets": ["a"], "batchsize": 1})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
