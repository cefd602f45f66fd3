"""Where a run of the example model writes, and whether a checkpoint can continue it."""

import pickle
from itertools import chain, count
from pathlib import Path

import torch

from cotrain.errors import CotrainError
from cotrain.example.model import WorldActionModel
from cotrain.recipe.mixture import Mixture

CHECKPOINT = "last.ckpt"


def run_folder(chosen: Path | None, resume: Path | None) -> Path:
    """Never one whose checkpoint would be lost. By default a resumed run stays where it is."""

    def is_free(folder: Path) -> bool:
        return not (folder / CHECKPOINT).exists() or bool(resume and resume.samefile(folder / CHECKPOINT))

    if chosen is None and resume and resume.name == CHECKPOINT:
        return resume.parent
    if chosen is None:
        names = chain(["cotrain-run"], (f"cotrain-run-{number}" for number in count(2)))
        return next(filter(is_free, map(Path, names)))
    if not is_free(chosen):
        raise CotrainError(
            "holds another run's checkpoint.",
            f"Continue it with --resume {chosen / CHECKPOINT}, or choose another --output.",
            file=chosen,
        )
    return chosen


def check_resumable(path: Path, recipe: Mixture, steps: int) -> None:
    if not path.is_file():
        raise CotrainError("no such checkpoint.", "Name a .ckpt file.", file=path)
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        weights, done = checkpoint["state_dict"], checkpoint["global_step"]
    except (OSError, RuntimeError, pickle.UnpicklingError, LookupError, TypeError):
        raise CotrainError("is not a checkpoint of `cotrain fit`.", f"Name a run's {CHECKPOINT}.", file=path) from None
    try:
        WorldActionModel(recipe.max_state_dim, recipe.max_action_dim).load_state_dict(weights)
    except RuntimeError:
        raise CotrainError(
            f"its weights do not fit the example model at max_state_dim {recipe.max_state_dim} and "
            f"max_action_dim {recipe.max_action_dim}.",
            "Use the widths that it was trained with.",
            file=path,
        ) from None
    if done >= steps:
        raise CotrainError(f"has taken {done} steps already.", "Raise --steps, which counts them too.", file=path)
