"""CotrainCollator: samples to a batch of tensors, with the prompts tokenized."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import tree

from cotrain.errors import CotrainError, listing
from cotrain.recipe.mixture import Mixture
from cotrain.samples.assembly import PICTURE_KEYS, first_blocks
from cotrain.text.tokenizer import TokenizerLike, load_tokenizer

Batch = dict[str, Any]  # tensors, and lists of strings under `prompt` and `instruction`
Embed = Callable[[Sequence[str], int], torch.Tensor]

_NESTED = (dict, list, tuple)
_TEXT_MASKS = {"text": "text_attention_mask", "text_negative": "text_attention_mask_negative"}


class _Leaf:
    """Keeps dm-tree from taking a list of numbers apart."""

    def __init__(self, value: Any) -> None:
        self.value = value


class CotrainCollator:
    """Stack samples of any embodiments into one batch.

    Args:
        tokenizer: A hub name, a folder, or a fast tokenizer of transformers. With None, there are `strings` and no ids.
        has_real_action_as_column: Shape `has_real_action` as [B, 1], for DreamZero's unmodified loss.
        trim_padding: Cut the trailing blocks that are padding in every sample.
        text_length: Token ids in a prompt, padding included; by default 512.
        pad_token: For a tokenizer whose padding token is not found by itself.
        strings: Add `prompt` and `instruction`, which are lists of strings.
        embed: Takes prompts and `text_length`, and gives `text_embedding` or `text_negative_embedding`.
    """

    def __init__(
        self,
        tokenizer: TokenizerLike = "google/umt5-xxl",
        *,
        has_real_action_as_column: bool = False,
        trim_padding: bool = False,
        text_length: int | None = None,
        pad_token: str | None = None,
        strings: bool = False,
        embed: Embed | None = None,
    ) -> None:
        loaded = load_tokenizer(tokenizer)
        self.tokenizer = loaded.with_settings(text_length or loaded.length, pad_token or loaded.pad_token)
        self.has_real_action_as_column = has_real_action_as_column
        self.trim_padding = trim_padding
        self.strings = strings or loaded.is_absent
        self.embed = embed

    def __call__(
        self, samples: Sequence[Mapping[str, Any]] | Mapping[str, Any], *, images: torch.Tensor | None = None
    ) -> Batch:
        """Each item is a sample, or a batch that the transform made. Nested values get dotted keys.

        `images` is for samples that were painted straight into it, and saves the copy.
        """
        items = [samples] if isinstance(samples, Mapping) else samples
        rows = [row for item in items for row in _rows(item)]
        if not rows:
            raise CotrainError("CotrainCollator: there are no samples.", "Pass at least one.")
        if uneven := {key for row in rows for key in row.keys() ^ rows[0].keys()}:
            raise CotrainError(
                f"CotrainCollator: only some samples have {listing(sorted(uneven))}.",
                "Give every `DreamTransform` the same `training`, and let your transforms add the same keys to all.",
            )
        batch: Batch = {}
        if self.strings:
            batch["prompt"] = [str(row["text"]) for row in rows]
            batch["instruction"] = [getattr(row["text"], "instruction", row["text"]) for row in rows]
        for key in (key for key in rows[0] if not (key in _TEXT_MASKS and self.tokenizer.is_absent)):
            values = [row[key] for row in rows]
            if key in _TEXT_MASKS:
                ids, masks = zip(*map(self.tokenizer.encode, values), strict=True)
                batch[key], batch[_TEXT_MASKS[key]] = _stacked(key, ids), _stacked(key, masks)
                if self.embed:
                    batch[f"{key}_embedding"] = self.embed(values, self.tokenizer.length)
            elif key == "view_mask":
                views = max(map(len, values))
                batch[key] = _stacked(key, [[*mask, *[False] * (views - len(mask))] for mask in values])
            else:
                batch[key] = images if key in PICTURE_KEYS and images is not None else _stacked(key, values)
        if self.has_real_action_as_column and "has_real_action" in batch:
            batch["has_real_action"] = batch["has_real_action"][:, None]
        return _trimmed(batch) if self.trim_padding else batch


def collator_for(recipe: Mixture, embed: Embed | None = None) -> CotrainCollator:
    return CotrainCollator(
        recipe.tokenizer,
        has_real_action_as_column=recipe.has_real_action_as_column,
        trim_padding=recipe.window.short == "trim" and recipe.batching == "mixed",
        text_length=recipe.text.length,
        pad_token=recipe.text.pad_token,
        strings=recipe.text.strings,
        embed=embed,
    )


def _rows(item: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if not isinstance(item, Mapping) or "text" not in item:
        raise CotrainError(
            "CotrainCollator: a sample has no `text`.",
            "Pass what DreamTransform or CotrainDataset gives; under transformers.Trainer, set "
            "remove_unused_columns=False.",
        )
    if any(issubclass(kind, _NESTED) for kind in set(map(type, item.values()))):
        item = _dotted(item)
    if isinstance(item["text"], str):
        return [item]
    return [{key: value[index] for key, value in item.items()} for index in range(len(item["text"]))]


def _dotted(item: Mapping[str, Any]) -> dict[str, Any]:
    """A list counts as an array, unless it holds a dict."""

    def leaf(value: Any) -> _Leaf | None:
        is_list = isinstance(value, list | tuple)
        nests = any(isinstance(inner, Mapping) for inner in (value if is_list else [value]))
        return None if nests else _Leaf(value)

    flat: dict[str, Any] = {}
    for key, value in item.items():
        for path, found in tree.flatten_with_path(tree.traverse(leaf, value)):
            if (name := ".".join(map(str, (key, *path)))) in flat:
                raise CotrainError(f"CotrainCollator: two values would both be called {name!r}.", "Rename one.")
            flat[name] = found.value
    return flat


def _stacked(key: str, values: Sequence[Any]) -> torch.Tensor:
    try:
        if not isinstance(values[0], np.ndarray) and all(isinstance(value, torch.Tensor) for value in values):
            return torch.stack(list(values))  # NumPy has no bfloat16
        array = np.array(values)
    except (ValueError, RuntimeError):
        if len(shapes := {tuple(np.shape(value)) for value in values}) == 1:
            raise
        raise CotrainError(
            f"CotrainCollator: {key!r} comes in the shapes {listing(sorted(shapes))}.",
            "Give every transform the same `video`, `blocks` and widths, and every sample as many frames.",
        ) from None
    if array.dtype.kind not in "buif":
        raise CotrainError(f"CotrainCollator: {key!r} is not numbers, and a batch holds only tensors.", "Remove it.")
    return torch.from_numpy(array)


def _trimmed(batch: Batch) -> Batch:
    blocks, frames = batch["state"].shape[1], batch["frame_mask"].shape[1]
    per_block, rest = divmod(frames - 1, blocks)
    if rest or not per_block:
        raise CotrainError(
            f"CotrainCollator: {frames} frame(s) are not {blocks} equal block(s) and a last frame.",
            "Pass whole windows, or leave trim_padding off.",
        )
    used = batch["frame_mask"][:, :-1].reshape(-1, blocks, per_block).any(dim=2)
    used |= batch["state_mask"].any(dim=2)
    kept = 1 + max(used.any(dim=0).nonzero().flatten().tolist(), default=0)
    cut = {key: first_blocks(key, value, kept, blocks, axis=1) for key, value in batch.items()}
    return {key: value if value is batch[key] else value.contiguous() for key, value in cut.items()}
