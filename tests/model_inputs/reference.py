"""What the kernel computes, in plain torch: the definition to read, and the oracle for its tests."""

import torch
from einops import rearrange
from torch.nn import functional

from cotrain.render.canvas import Placement
from cotrain.samples.canvas_spec import BRIGHTNESS, CONTRAST, GREY_WEIGHTS, HUE, SATURATION, Augmentation


def render(frames: torch.Tensor, placement: Placement, augmentation: Augmentation) -> torch.Tensor:
    """uint8 [T, H, W, 3] to the uint8 picture that fills `placement.target`."""
    source, target = placement.source, placement.target
    video = rearrange(frames, "t h w c -> t c h w").float() / 255
    video = video[..., source.rows, source.columns]
    size = (target.height, target.width // placement.repeat)
    video = functional.interpolate(video, size, mode="bilinear", antialias=True)
    for operation, factor in augmentation.jitter:
        video = _JITTER[operation](video, factor).clamp(0, 1)
    video = video.repeat_interleave(placement.repeat, dim=-1)
    return rearrange((video * 255).to(torch.uint8), "t c h w -> t h w c")


def _grey(video: torch.Tensor) -> torch.Tensor:
    return (video * torch.tensor(GREY_WEIGHTS).view(3, 1, 1)).sum(dim=1, keepdim=True)


def _brightness(video: torch.Tensor, factor: float) -> torch.Tensor:
    return video * factor


def _contrast(video: torch.Tensor, factor: float) -> torch.Tensor:
    return factor * video + (1 - factor) * _grey(video).mean(dim=(2, 3), keepdim=True)


def _saturation(video: torch.Tensor, factor: float) -> torch.Tensor:
    return factor * video + (1 - factor) * _grey(video)


def _hue(video: torch.Tensor, turns: float) -> torch.Tensor:
    red, green, blue = video.split(1, dim=1)
    value = video.amax(dim=1, keepdim=True)
    chroma = value - video.amin(dim=1, keepdim=True)
    divisor = chroma.clamp_min(1e-12)
    sixths = torch.where(
        value == red,
        (green - blue) / divisor,
        torch.where(value == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor),
    )
    sector = (torch.tensor([5.0, 3.0, 1.0]).view(3, 1, 1) + sixths + 6 * turns) % 6
    return value - chroma * torch.minimum(sector, 4 - sector).clamp(0, 1)


_JITTER = {BRIGHTNESS: _brightness, CONTRAST: _contrast, SATURATION: _saturation, HUE: _hue}
