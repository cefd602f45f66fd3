"""Give DreamZero's training pass what the stores hold, in place of what its encoders would make."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cotrain.errors import CotrainError

_OUR_ENCODERS = "cotrain.integrations.dreamzero.encoders"


def from_stores(batch: Any, transformer: Any) -> tuple[Any, dict[str, Callable[..., Any]]]:
    """The batch as the action head can take it, and by name what stands in for the head's methods."""
    stand_ins: dict[str, Callable[..., Any]] = {}
    # The model has cast every float to the dtype of its weights, but its encoders give bfloat16.
    if "text_embedding" in batch:
        _check_text(batch["text_embedding"], transformer)
        stand_ins["encode_prompt"] = lambda *_: batch["text_embedding"].bfloat16()
    if "latents" not in batch:
        return batch, stand_ins
    _check_latents(batch, transformer)
    latents = batch["latents"].bfloat16()
    first_frame = batch.get("latents.first_frame", latents[:0])
    stand_ins["encode_video"] = lambda *_: latents
    stand_ins["encode_image"] = lambda *_: (batch["latents.clip_features"], first_frame, None)
    one_pixel = latents.new_zeros(1, 1, 1, 1, 3)  # for the head to prepare, and then to pass to the stand-ins
    return type(batch)({**batch, "images": one_pixel}), stand_ins


def _check_text(embedding: Tensor, transformer: Any) -> None:
    if embedding.shape[-1] != transformer.text_dim:
        raise CotrainError(
            f"The stored text embeddings are {embedding.shape[-1]} wide, and the model takes {transformer.text_dim}.",
            f"Make a new store with `--encoder {_OUR_ENCODERS}:text`.",
        )


def _check_latents(batch: Any, transformer: Any) -> None:
    _, channels, _, height, width = batch["latents"].shape
    needed = ["latents.clip_features", *(["latents.first_frame"] if transformer.concat_first_frame_latent else [])]
    tokens = (height // 2) * (width // 2)
    if (channels, tokens) != (transformer.out_dim, transformer.frame_seqlen):
        cause = (
            f"The stored latents have {channels} channels and {tokens} tokens a frame, and the model takes "
            f"{transformer.out_dim} and {transformer.frame_seqlen}."
        )
    elif lacking := [key for key in needed if key not in batch]:
        cause = f"The store of latents lacks {' and '.join(lacking)}, which tell the model of the first frame."
    else:
        return
    encoder = "latents_14b" if transformer.concat_first_frame_latent else "latents_5b"
    raise CotrainError(cause, f"Make a new store with `--encoder {_OUR_ENCODERS}:{encoder}`.")
