"""Every prompt that a mixture can give, and all else that decides its embedding."""

import json
from collections.abc import Iterator

import numpy as np

from cotrain.cache import Arrays, cached, digest
from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.mixture import Mixture
from cotrain.samples.assembly import prompt_of
from cotrain.stores.contents import key_of
from cotrain.stores.manifest import Facts
from cotrain.text.instructions import usable_instructions
from cotrain.text.paraphrases import wordings_of
from cotrain.text.prompts import NEGATIVE_PROMPT, negative_prompt, template_of
from cotrain.text.tokenizer import Tokenizer


def prompts_of(dataset: BoundDataset, recipe: Mixture) -> Iterator[str]:
    """Some may come twice."""
    embodiment, index = dataset.robot.embodiment, dataset.index
    yield from (negative_prompt(recipe.text), "", prompt_of(embodiment, recipe, None))
    for text in range(0 if recipe.always_use_default_instruction else len(index.text_offsets) - 1):
        for instruction in usable_instructions(index.texts(text)):
            for wording in wordings_of(instruction, dataset.paraphrases):
                yield prompt_of(embodiment, recipe, wording)


def prompt_keys(dataset: BoundDataset, recipe: Mixture) -> np.ndarray:
    """int64 [prompts]. Cached, as repairing a hundred thousand texts takes a while."""

    def compute() -> Arrays:
        return {"keys": np.fromiter(map(key_of, prompts_of(dataset, recipe)), np.int64)}

    settings = recipe.model_dump(include={"text", "always_use_default_instruction", "formalize_language"})
    wording = [template_of(dataset.robot.embodiment), sorted(dataset.paraphrases.items()), settings]
    return cached("prompts", digest(dataset.index.text_bytes, wording), compute)["keys"]


def text_facts(tokenizer: Tokenizer) -> Facts:
    """Not the tokenizer's whole file, which each version of its library writes in its own way."""

    def compute() -> Arrays:
        definition = json.loads(tokenizer.definition)
        own = definition["model"]["vocab"]
        ids = own if isinstance(own, dict) else {piece: number for number, (piece, _) in enumerate(own)}
        # Text never yields a special token, so those do not count.
        added = {one["content"]: one["id"] for one in definition.get("added_tokens", ()) if not one["special"]}
        return {"key": np.array(key_of(sorted((ids | added).items())))}

    vocabulary = cached("vocabulary", digest(np.frombuffer(tokenizer.definition, np.uint8)), compute)["key"]
    ids, mask = tokenizer.encode(NEGATIVE_PROMPT)
    return {"tokenizer": digest(vocabulary, ids[mask == 1]), "text.length": str(tokenizer.length)}
