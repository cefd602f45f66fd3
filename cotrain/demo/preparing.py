"""Lay out the demo's folder: its datasets, a tokenizer if need be, and the recipe."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np

from cotrain.demo.rendering import TASKS, render_dataset
from cotrain.demo.tokenizer import build_tokenizer
from cotrain.errors import CotrainError
from cotrain.progress import tracked
from cotrain.recipe.loading import CONFIGS, load_embodiment, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.text.prompts import NEGATIVE_PROMPT

log = logging.getLogger(__name__)

_PATIENCE_S = 10
_LOAD_TOKENIZER = "import sys; from cotrain.text.tokenizer import load_tokenizer; load_tokenizer(sys.argv[1])"


def prepare_demo(folder: Path, *, needs_tokenizer: bool = True) -> Path:
    """Returns the recipe's path."""
    text = (CONFIGS / "mixtures" / "demo.yaml").read_text(encoding="utf-8")
    path = folder / "mix.yaml"
    with_own_tokenizer = text.replace(Mixture.model_fields["tokenizer"].default, "./tokenizer")
    if path.is_file() and path.read_text(encoding="utf-8", errors="replace") not in (text, with_own_tokenizer):
        raise CotrainError(
            "differs from the demo's recipe, which would replace it.",
            f"Train on it with `cotrain fit {path}`, or choose another --output.",
            file=path,
        )
    if not path.is_file() and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CotrainError(
            "holds something other than the demo, which it might overwrite.", "Choose another --output.", file=folder
        )
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")

    recipe = load_mixture(path)
    prompts = [NEGATIVE_PROMPT, *(task.lower() for task in TASKS.values())]
    for number, entry in enumerate(tracked(recipe.datasets, "Rendering datasets", len(recipe.datasets))):
        embodiment = load_embodiment(entry.embodiment or {})
        render_dataset(
            Path(entry.path), embodiment, entry.instance or embodiment.instance, np.random.default_rng(number)
        )
        prompts.append(embodiment.prompt or "")
    if needs_tokenizer and not _loads_soon(recipe.tokenizer):
        log.warning(
            "%s did not load within %d seconds, so the demo builds a small tokenizer. Its ids are not UMT5's.",
            *(recipe.tokenizer, _PATIENCE_S),
        )
        build_tokenizer(folder / "tokenizer", prompts)
        path.write_text(with_own_tokenizer, encoding="utf-8")
    return path


def _loads_soon(tokenizer: str) -> bool:
    """In a process of its own, as a download that hangs cannot be stopped otherwise."""
    try:
        command = [sys.executable, "-c", _LOAD_TOKENIZER, tokenizer]
        return subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False
