"""Stored embeddings of every prompt that a mixture can give."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cotrain.cache import Arrays, cached, digest
from cotrain.errors import CotrainError, brief
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.mixture import Mixture
from cotrain.render.memory import Buffers
from cotrain.samples.assembly import prompt_of
from cotrain.stores.staleness import key_of
from cotrain.stores.store import Facts, Store, Tensors, refuse_changes
from cotrain.text.instructions import usable_instructions, wordings_of
from cotrain.text.prompts import NEGATIVE_PROMPT, negative_prompt, template_of
from cotrain.text.tokenizer import Tokenizer

EMBEDDING = "embedding"  # bfloat16 [tokens, D]
_PROMPTS_KEPT = 128  # about a megabyte each from UMT5


class TextStore:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._recent: OrderedDict[str, Callable[[], Tensors | None]] = OrderedDict()
        self._buffers = Buffers(shared=False)  # fresh megabytes would cost more than all the rest of a sample

    def check(self, mixture: BoundMixture, tokenizer: Tokenizer) -> None:
        check_text_settings(self.store, tokenizer)
        for dataset in mixture.datasets:
            keys = prompt_keys(dataset, mixture.recipe)
            if absent := set(keys[~self.store.index.holds(keys)].tolist()):
                first = next(prompt for prompt in prompts_of(dataset, mixture.recipe) if key_of(prompt) in absent)
                raise self.store.lacking(
                    f"it lacks {len(absent):,} prompt(s) of {dataset.name}, such as {brief(first)!r}."
                )

    def expect(self, prompt: str) -> None:
        """Begin to read what a batch will soon ask for."""
        if prompt not in self._recent:
            self._recent[prompt] = self.store.read_later(key_of(prompt))
        self._recent.move_to_end(prompt)
        if len(self._recent) > _PROMPTS_KEPT:
            self._recent.popitem(last=False)

    def embeddings(self, prompts: Sequence[str], length: int) -> torch.Tensor:
        """bfloat16 [B, length, D], zero past each prompt's end."""
        found = [self._embedding(prompt) for prompt in prompts]
        memory = self._buffers.lease((len(found), length, found[0].shape[1] * torch.bfloat16.itemsize)).array
        padded = torch.from_numpy(memory).view(torch.bfloat16)
        for row, raw, embedding in zip(padded, memory, found, strict=True):
            row[: len(embedding)], raw[len(embedding) :] = embedding, 0
        return padded

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store,)

    def _embedding(self, prompt: str) -> torch.Tensor:
        self.expect(prompt)
        reading = self._recent.pop(prompt)  # so that a failure is not kept
        if (tensors := reading()) is None:
            raise CotrainError(
                f"has no embedding of the prompt {brief(prompt)!r}, which the recipe itself does not give.",
                "A transform must leave the text as it is. Put other wordings under `paraphrases`.",
                file=self.store.storage.location,
            )
        self._recent[prompt] = reading
        return tensors[EMBEDDING]


def check_text_settings(store: Store, tokenizer: Tokenizer) -> None:
    stored, current = store.manifest.facts, text_facts(tokenizer)
    for key, what in (("text.length", "another length of prompt"), ("tokenizer", "another tokenizer")):
        refuse_changes(store.storage, what, {key: stored[key]}, {key: current[key]})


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
