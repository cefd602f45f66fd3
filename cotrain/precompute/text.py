"""Embed every prompt that a recipe can give."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cotrain.errors import CotrainError
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.precompute.encoders import Encoder
from cotrain.precompute.run import Entries, Run, Summary, ranks_together
from cotrain.recipe.loading import MixtureLike
from cotrain.samples.collate import collator_for
from cotrain.stores.staleness import key_of
from cotrain.stores.text import EMBEDDING, check_text_settings, prompts_of, text_facts
from cotrain.text.tokenizer import FILE_NAME, Tokenizer, load_tokenizer


def precompute_text(
    recipe: MixtureLike,
    encoder: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 32,
    precision: str | None = None,
    device: str | torch.device | None = None,
    dry_run: bool = False,
) -> Summary:
    """Add to a store the prompts that it lacks. In a process group, or under torchrun, every rank must call this.

    Args:
        encoder: A hub name, a folder or module:callable. By default the recipe's, or else the store's.
        output: A folder or an address. By default the recipe's `precomputed.text`.
        batch_size: Prompts that are encoded at once.
        precision: What a built-in encoder computes in: "float32", the default, or "bfloat16".
        device: By default this rank's GPU, if there is one.
        dry_run: Only work out the `Summary`.
    """
    with ranks_together():
        run = Run("text", loaded := load_recipe(recipe), output, device)
        tokenizer = collator_for(loaded).tokenizer
        if tokenizer.is_absent:
            raise CotrainError("Encoding text needs its token ids.", "Name a `tokenizer`.")
        model, store = run.open(os.fspath(encoder or ""), precision, text_facts(tokenizer))
        check_text_settings(store, tokenizer)
        _check_same_ids(model, tokenizer)

        distinct = {prompt for dataset in run.mixture.datasets for prompt in prompts_of(dataset, loaded)}
        prompts = sorted(distinct, key=lambda prompt: (-len(prompt), prompt))  # so that a batch needs little padding
        is_new = ~store.index.holds(np.fromiter(map(key_of, prompts), np.int64))
        width = getattr(model.encode, "width", None) if dry_run else None
        if width is None:
            [(key, trial)] = _embedded(model, tokenizer, [prompts[is_new.argmin()]], run.device)
            run.check_same_output(store, key, trial)
            width = trial[EMBEDDING].shape[-1]

        # Cut from all prompts, so that a run which was killed encodes the same batches as one that was not.
        batches = [
            batch
            for first in range(0, len(prompts), batch_size)
            if (batch := [prompts[first + nth] for nth in np.flatnonzero(is_new[first : first + batch_size])])
        ]
        tokens = sum(int(tokenizer.encode(prompt)[1].sum()) for batch in batches for prompt in batch)
        summary = Summary(
            run.storage.location, len(prompts), int(is_new.sum()), tokens * width * torch.bfloat16.itemsize
        )
        run.announce(summary, "prompts")
        if not dry_run:
            own = batches[run.ranks.rank :: run.ranks.world_size]
            run.write(store, summary, {}, (_embedded(model, tokenizer, batch, run.device) for batch in own), len(own))
        return summary


@torch.no_grad()
def _embedded(encoder: Encoder, tokenizer: Tokenizer, prompts: Sequence[str], device: torch.device) -> Entries:
    ids, masks = (torch.from_numpy(np.stack(column)) for column in zip(*map(tokenizer.encode, prompts), strict=True))
    # An empty prompt may have no token at all, and then keeps one row of zeros.
    lengths = masks.sum(dim=1).clamp_min(1).tolist()
    ids, masks = ids[:, : max(lengths)], masks[:, : max(lengths)]
    output: Any = encoder.encode(ids.to(device), masks.to(device))
    if not isinstance(output, torch.Tensor) or output.ndim != 3 or output.shape[:2] != ids.shape:
        given = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise CotrainError(
            f"encoder {encoder.identity.name}: returned {given} for ids of {list(ids.shape)}.",
            "Return a tensor [batch, length, width].",
        )
    embeddings = output.to("cpu", torch.bfloat16).masked_fill(masks[..., None] == 0, 0)
    if not embeddings.isfinite().all():
        raise CotrainError(f"encoder {encoder.identity.name}: returned NaN or infinity.", "Run it in float32.")
    return [
        (key_of(prompt), {EMBEDDING: embedding[:length].clone()})
        for prompt, embedding, length in zip(prompts, embeddings, lengths, strict=True)
    ]


def _check_same_ids(encoder: Encoder, tokenizer: Tokenizer) -> None:
    files = [encoder.folder / folder / FILE_NAME for folder in ("", "tokenizer")] if encoder.folder else []
    for file in filter(os.path.isfile, files):
        if text_facts(load_tokenizer(file).with_settings(tokenizer.length, None)) != text_facts(tokenizer):
            raise CotrainError(
                "The recipe's tokenizer gives other ids than the encoder's own, so the embeddings would mean nothing.",
                f"Set `tokenizer: {file.parent}`.",
            )
