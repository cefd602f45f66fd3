import ast
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import cotrain
from cotrain.recipe.loading import builtin_embodiments

PACKAGE = Path(cotrain.__file__).parent
# Each may import only those before it.
LAYERS = [
    *("errors", "limits", "arrays", "progress", "compiling", "output", "cache", "parallel"),
    *("set_up_cache", "cached_property"),
    *("recipe", "storage", "video", "formats", "steps", "text", "artifacts", "statistics", "sampling", "mixture"),
    *("samples", "render", "serving", "stores", "loader", "precompute"),
    *("integrations", "example", "tools", "demo", "testing", "cli", "__main__"),
]
# What a layer must not know, although it comes before it.
UNKNOWN = {
    "render": {"recipe", "formats", "steps", "mixture", "sampling"},
    "serving": {"storage", "formats", "mixture"},
    "artifacts": {"formats", "video"},
    "samples": {"storage"},
    "integrations": {"storage", "video", "formats"},
}


def imports():
    """(layer, imported module) for every import in the package."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if layer != "__init__" else []:
            if isinstance(node, ast.ImportFrom):
                yield layer, node.module
            elif isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)


def test_imports_point_one_way():
    inner = {(layer, module.split(".")[1]) for layer, module in imports() if module.startswith("cotrain.")}
    assert {(layer, other) for layer, other in inner if LAYERS.index(other) > LAYERS.index(layer)} == set()
    assert {(layer, other) for layer, other in inner if other in UNKNOWN.get(layer, ())} == set()


def modules_with(pattern):
    texts = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    return [name for name, text in texts.items() if re.search(pattern, text, re.MULTILINE)]


def test_only_its_integration_and_the_example_know_lightning():
    knowing = modules_with(r"^\s*(from|import) lightning")
    assert knowing
    assert [name for name in knowing if not name.startswith(("integrations/lightning/", "example/"))] == []


def test_only_the_lerobot_format_knows_its_file_names():
    knowing = modules_with(r"meta/(?!episode_ends)|\binfo\.json|modality\.json|episodes\.jsonl")
    assert knowing
    assert [name for name in knowing if not name.startswith(("formats/lerobot/", "demo/writing.py"))] == []


# A worker also imports the module of any footage that it is sent.
WORKER_MODULES = ", cotrain.".join(
    [
        "loader.worker",
        "loader.sample",
        *(name.removesuffix(".py").replace("/", ".") for name in modules_with(r"^class \w+\(Footage\)")),
    ]
)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("loader.stream", ["lightning", "numba"]), (WORKER_MODULES, ["torch"])],
    ids=["stream", "worker"],
)
def test_what_is_not_needed_is_not_imported(module, unwanted):
    program = f"import sys, cotrain.{module}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=PACKAGE.parent) == "[]\n"


def test_no_robot_is_named_in_python():
    names = re.compile("|".join(rf"\b{name}\b" for name in builtin_embodiments()))
    assert [path.name for path in PACKAGE.rglob("*.py") if names.search(path.read_text(encoding="utf-8"))] == []


def test_everything_public_is_documented():
    for name in cotrain.__all__:
        assert f"`{name}`" in cotrain.__doc__
        assert getattr(cotrain, name).__doc__


@pytest.mark.parametrize("module", ["", ".steps", ".formats", ".precompute", ".testing", ".integrations.dreamzero"])
def test_the_reference_has_every_public_name(module):
    reference = (PACKAGE.parent / "docs/api.md").read_text(encoding="utf-8")
    section = reference.split(f"\n## `cotrain{module}`\n")[1].split("\n## ")[0]
    package = import_module(f"cotrain{module}")
    assert [name for name in package.__all__ if f"`{name}`" not in section or not hasattr(package, name)] == []


RELEASED = {
    "cotrain": "CotrainCollator CotrainDataModule CotrainDataset CotrainError DreamTransform MixtureMonitor Processor "
    "StepCheckpoint",
    "cotrain.steps": "Dimension Motion PartSpec PartStep Parts Space Step register_step",
    "cotrain.example.model": "WorldActionModel",
    "cotrain.cli.main": "main",
}


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_still_imports(module):
    assert [name for name in RELEASED[module].split() if not hasattr(import_module(module), name)] == []
