"""DreamZero's own frozen encoders: for `cotrain precompute`, and left out of a model that trains from stores."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import interpolate

from cotrain.cached_property import cached_property
from cotrain.integrations.dreamzero.checkout import config_folder
from cotrain.integrations.dreamzero.fixes import clip_features
from cotrain.integrations.dreamzero.shapes import OWN_SIZE, encoded_size
from cotrain.stores.staleness import file_digest
from cotrain.stores.store import StoreKind

_UMT5_WIDTH = 4096
_NO_TRANSFORMER_WEIGHTS = "++action_head_cfg.config.skip_component_loading=true"
# By store, the parts of the head whose work it holds.
PARTS: dict[StoreKind, tuple[str, ...]] = {"text": ("text_encoder",), "latents": ("image_encoder", "vae")}


class Absent(torch.nn.Module):
    """Stands where a part would be. The head loads each encoder from a file, so this one names an empty file."""

    def __init__(self, no_weights: str) -> None:
        super().__init__()
        self.model = torch.nn.Module()
        self.text_encoder_pretrained_path = self.image_encoder_pretrained_path = self.vae_pretrained_path = no_weights


@contextmanager
def leaving_out(parts: Iterable[str], head_config: Any) -> Iterator[None]:
    """For as long as this lasts, the config has `Absent` for each part, such as `vae`."""
    own = {f"{part}_cfg": head_config[f"{part}_cfg"] for part in parts}
    with TemporaryDirectory() as folder:
        torch.save({}, no_weights := Path(folder, "empty.pth"))
        for key in own:
            head_config[key] = {"_target_": f"{__name__}.{Absent.__name__}", "no_weights": str(no_weights)}
        try:
            yield
        finally:
            for key, config in own.items():
                head_config[key] = config


class Encoders:
    """`text` and `latents` are encoders for `cotrain precompute`. They work in bfloat16, as the shipped scripts do.

    Args:
        words: Of DreamZero's launch line. What counts is the action head, and the files of its encoders.
    """

    def __init__(self, *words: str) -> None:
        # DreamZero's default `data` does not exist. The last two words keep the head from touching its transformer.
        self._words = ["data=dreamzero/droid_relative", *words, "train_architecture=full", _NO_TRANSFORMER_WEIGHTS]

    def text(self, device: torch.device | str) -> "TextEncoder":
        config = self._head_config()
        return TextEncoder(config, device, facts_of("text", config.config))

    def latents(self, device: torch.device | str) -> "VideoEncoder":
        config = self._head_config()
        return VideoEncoder(_head_for("latents", config, device), facts_of("latents", config.config), config.config)

    def _head_config(self) -> Any:
        folder = config_folder()
        import hydra  # only now, as it comes with DreamZero

        with hydra.initialize_config_dir(folder, version_base=None):
            return hydra.compose("conf", self._words).model.config.action_head_cfg


@dataclass(frozen=True)
class TextEncoder:
    """It is built when it is first called, so that a dry run does not fill 22 GB."""

    config: Any
    device: torch.device | str
    facts: Mapping[str, str]  # which the store keeps

    @property
    def width(self) -> int:
        return int(self.config.config.text_encoder_cfg.get("dim", _UMT5_WIDTH))

    @cached_property
    def head(self) -> Any:
        return _head_for("text", self.config, self.device)

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Both [B, L], to [B, L, D]."""
        return self.head.text_encoder(ids.to(self.head.device), mask.to(self.head.device))


@dataclass(frozen=True)
class VideoEncoder:
    head: Any
    facts: Mapping[str, str]
    head_config: Any

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """uint8 [B, T, H, W, 3] to `latents`, and what the transformer is told of the first frame.

        That is `clip_features` [B, 257, 1280], and for the 14B model `first_frame` [B, 4 + C, T', H', W'].
        """
        head = self.head
        frames = head.normalize_video(rearrange(images.to(head.device), "b t h w c -> (b t) c h w") / 255).bfloat16()
        video = rearrange(frames, "(b t) c h w -> b c t h w", b=len(images))
        if (size := encoded_size(self.head_config)) not in (None, video.shape[3:]):
            video = interpolate(video.flatten(0, 1).contiguous(), size, mode="bilinear").unflatten(0, video.shape[:2])
        tiles = (head.tile_size_height, head.tile_size_width), (head.tile_stride_height, head.tile_stride_width)
        encoded, first = {"latents": head.encode_video(video, head.tiled, *tiles)}, video[:, :, :1].transpose(1, 2)
        if self.head_config.diffusion_model_cfg.get("concat_first_frame_latent", True):
            encoded["clip_features"], encoded["first_frame"], _ = head.encode_image(first, *video.shape[2:])
        else:
            encoded["clip_features"] = clip_features(head, first)
        return encoded


def facts_of(store: StoreKind, head_config: Any) -> dict[str, str]:
    """What decides a store's tensors. Weights count only if the launch line names a file that is here."""
    facts = {}
    for part in PARTS[store]:
        key = f"{part}_pretrained_path"
        if (file := head_config[f"{part}_cfg"].get(key)) and Path(file).is_file():
            facts[key] = file_digest(Path(file))
    if store == "latents":
        facts["size"] = str(encoded_size(head_config))
        facts["tiled"] = str(head_config.tiled)
    return facts


def _head_for(store: StoreKind, config: Any, device: torch.device | str) -> Any:
    """An action head with nothing but that store's encoders."""
    from hydra.utils import instantiate

    others = [part for other, parts in PARTS.items() if other != store for part in parts]
    with leaving_out([*others, "diffusion_model"], config.config):
        head = instantiate(config)
    head._device = str(device)
    return head.to(device, torch.bfloat16).eval().requires_grad_(False)


_WAN_14B = Encoders()
_WAN22 = "model/dreamzero/action_head=wan_flow_matching_action_tf_wan22"
_WAN_5B = Encoders(_WAN22)
_WAN_5B_OWN_SIZE = Encoders(_WAN22, *(f"++action_head_cfg.config.{key}={value}" for key, value in OWN_SIZE.items()))
# With Wan's published weights, which DreamZero takes from the Hub.
text, latents_14b, latents_5b = _WAN_14B.text, _WAN_14B.latents, _WAN_5B.latents
latents_5b_own_size = _WAN_5B_OWN_SIZE.latents  # for datasets with canvases of their own
