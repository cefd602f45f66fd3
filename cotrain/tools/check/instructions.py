"""Checks of a dataset's instructions and markers."""

from collections.abc import Iterator

import numpy as np

from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS
from cotrain.recipe.mixture import Mixture
from cotrain.text.instructions import Instruction, cleaned
from cotrain.text.prompts import Prompt, template_of
from cotrain.text.tokenizer import Tokenizer
from cotrain.tools.check.findings import Finding, Severity


def check_instructions(dataset: BoundDataset, recipe: Mixture, tokenizer: Tokenizer | None) -> Iterator[Finding]:
    index, embodiment = dataset.index, dataset.robot.embodiment

    def where(spans: np.ndarray, severity: Severity, code: str, message: str, fix: str) -> Iterator[Finding]:
        episodes = set(index.span_episodes[spans].tolist()) - index.faults.keys()
        if episodes:
            yield Finding.about(dataset, episodes, severity, code, message, fix)

    def is_cut(usable: list[Instruction]) -> bool:
        prompts = (
            Prompt(template_of(embodiment), cleaned(one.text or "", recipe.formalize_language)) for one in usable
        )
        return tokenizer is not None and any(tokenizer.count(prompt) > recipe.text.length for prompt in prompts)

    yield from where(
        dataset.spans_where(lambda usable: not any(one.text for one in usable)),
        "warning",
        "placeholder_instructions",
        "The instruction is empty or a placeholder, so the default one is used.",
        "Write instructions, or name another source under `instructions` in the embodiment.",
    )
    yield from where(
        dataset.spans_where(is_cut),
        "warning",
        "cut_prompts",
        f"The prompt is over {recipe.text.length} tokens, so the instruction is cut.",
        "Shorten it.",
    )
    yield from where(
        dataset.marked_spans(*PSEUDO_ACTION_COLUMNS),
        "error",
        "latent_action",
        "Marked as both LAPA and DREAM.",
        "Keep one marker.",
    )
    flat_width = recipe.window.steps * recipe.max_action_dim
    for kind, name in PSEUDO_ACTION_COLUMNS.items():
        column = dataset.schema.columns.get(name)
        if column is None or recipe.max_action_dim < column.width != flat_width:
            found = f"{column.width} wide" if column else "missing"
            message = f"Marked as {kind.upper()}, but the column {name!r} is {found}."
            fix = (
                f"Give it {flat_width} numbers for the whole window, or at most {recipe.max_action_dim} for each step."
            )
            yield from where(dataset.marked_spans(kind), "error", "latent_action", message, fix)
