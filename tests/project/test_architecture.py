import ast
import re
from pathlib import Path

import cotrain
from cotrain.recipe.loading import builtin_embodiments

PACKAGE = Path(cotrain.__file__).parent
# Each may import only those before it.
LAYERS = [
    *("errors", "limits", "spacing", "progress", "compiling", "cache", "output", "clip"),
    *("recipe", "datasets", "sampling", "steps", "video", "text", "transforms", "robots", "serving", "statistics"),
    *("loading", "training", "example", "tools", "demo", "cli", "__main__"),
]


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
    assert not {("serving", "datasets"), ("transforms", "datasets")} & inner


def test_only_training_knows_lightning():
    assert {layer for layer, module in imports() if module.startswith("lightning")} == {"training", "example"}


def test_no_robot_is_named_in_python():
    names = re.compile("|".join(rf"\b{name}\b" for name in builtin_embodiments()))
    assert [path.name for path in PACKAGE.rglob("*.py") if names.search(path.read_text(encoding="utf-8"))] == []


def test_everything_public_is_documented():
    for name in cotrain.__all__:
        assert f"`{name}`" in cotrain.__doc__
        assert getattr(cotrain, name).__doc__
