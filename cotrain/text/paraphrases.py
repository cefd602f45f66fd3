"""Other wordings of a dataset's instructions, which a recipe supplies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from pydantic import TypeAdapter, ValidationError

from cotrain.errors import CotrainError
from cotrain.recipe.section import explain
from cotrain.storage.changes import Identity
from cotrain.storage.json_files import read_json
from cotrain.storage.named_files import named_file, read_named_yaml
from cotrain.text.instructions import Instruction, cleaned

Paraphrases = Mapping[str, tuple[str, ...]]  # by `wording_key`


def wording_key(text: str) -> str:
    """Equal for texts that differ only in letter case, spacing and punctuation."""
    return cleaned(text, True)


def read_paraphrases(given: Mapping[str, Sequence[str]] | str | None, retry_seconds: float) -> Paraphrases:
    """From the recipe's own mapping, or the file that it names."""
    if isinstance(given, str):
        return _read(given, named_file(given, retry_seconds).identity(), retry_seconds)
    return _keyed(given or {})


def wordings_of(instruction: Instruction, paraphrases: Paraphrases) -> tuple[str | None, ...]:
    return instruction.text, *(paraphrases.get(wording_key(instruction.text or ""), ()) if paraphrases else ())


def paraphrased(instruction: Instruction, paraphrases: Paraphrases, rng: np.random.Generator) -> Instruction:
    """The instruction's own wording and each of its paraphrases are equally likely."""
    wordings = wordings_of(instruction, paraphrases)
    return replace(instruction, text=wordings[rng.integers(len(wordings))])


@lru_cache(maxsize=4)  # many datasets may share one
def _read(path: str, identity: Identity | None, retry_seconds: float) -> Paraphrases:
    if path.lower().endswith(".json"):
        content = read_json(named_file(path, retry_seconds), unique_keys=True)
    else:
        content = read_named_yaml(path, retry_seconds)
    try:
        return _keyed(TypeAdapter(dict[str, list[str]]).validate_python(content))
    except ValidationError as error:
        raise CotrainError(f"{explain(error)}.", "Map each instruction to a list of texts.", file=path) from None


def _keyed(given: Mapping[str, Sequence[str]]) -> Paraphrases:
    keyed: dict[str, tuple[str, ...]] = {}
    for text, wordings in given.items():
        key = wording_key(text)
        keyed[key] = (*keyed.get(key, ()), *filter(str.strip, wordings))
    return keyed
