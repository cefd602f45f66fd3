"""Let one DreamZero model take a canvas of any size, batch by batch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

_TARGET = ("target_video_height", "target_video_width")
OWN_SIZE = dict.fromkeys(_TARGET, 0)  # in the head's config: each canvas is encoded at its own size
_PATCH = 2  # latents a side, in a token
_WAN22_CHANNELS = 48


def encoded_size(head: Any) -> tuple[int, int] | None:
    """The height and width that the model resizes the canvas to, if it does. `head` is the action head's config."""
    height, width = (getattr(head, key, None) for key in _TARGET)
    if height is not None and width is not None:
        return (height, width) if height else None
    return (176, 320) if head.diffusion_model_cfg.get("frame_seqlen") in (50, 55) else None


@contextmanager
def shaped_for(head: Any, batch: Mapping[str, Tensor]) -> Iterator[partial[None]]:
    """Fit the attention to a batch. That stays so, and what it yields does so again for a backward pass."""
    with ExitStack() as stack:
        if "latents" in batch:
            height, width = batch["latents"].shape[-2:]
        else:
            size = encoded_size(head.config) or batch["images"].shape[2:4]
            height, width = (side // (16 if head.model.out_dim == _WAN22_CHANNELS else 8) for side in size)
        if getattr(head.config, _TARGET[0], None) == 0:
            for key, side in zip(_TARGET, batch["images"].shape[2:4], strict=True):
                stack.enter_context(patch.object(head.config, key, side))
        fit = partial(_set_tokens, head.model, (height // _PATCH) * (width // _PATCH))
        fit()
        yield fit


def _set_tokens(transformer: Any, tokens: int, _: object = None) -> None:
    for attention in (block.self_attn for block in transformer.blocks):
        attention.max_attention_size = attention.max_attention_size // attention.frame_seqlen * tokens
        attention.frame_seqlen = tokens


def serve_any_shape(head: Any) -> None:
    head.lazy_joint_video_action = partial(_sample, head)


def _sample(head: Any, backbone_output: Any, action_input: Any, *arguments: Any, **keywords: Any) -> Any:
    with shaped_for(head, action_input):
        return type(head).lazy_joint_video_action(head, backbone_output, action_input, *arguments, **keywords)
