"""Stored embeddings of a mixture's prompts."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cotrain.errors import CotrainError, brief
from cotrain.mixture.mixture import BoundMixture
from cotrain.render.memory import Buffers
from cotrain.stores.contents import key_of
from cotrain.stores.manifest import refuse_changes
from cotrain.stores.prompts import prompt_keys, prompts_of, text_facts
from cotrain.stores.shards import Tensors
from cotrain.stores.store import Store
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
