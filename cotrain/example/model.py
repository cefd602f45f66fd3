"""A small flow-matching world-action model: given a first frame, a prompt and the state, it denoises video and actions.

It has DreamZero's shape at a tiny size, with average pooling for a video encoder and a bag of token
embeddings for a text encoder. Stored latents and text embeddings, of any size, are pooled to the sizes of those.
"""

from typing import Any

import torch
from einops import rearrange
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional

Batch = dict[str, Tensor]

LATENT_SIZE = (24, 48)
PATCH = 8
FRAMES_PER_LATENT = 4
_PATCHES = LATENT_SIZE[0] * LATENT_SIZE[1] // PATCH**2
_PATCH_WIDTH = 3 * PATCH**2
_FLAGS = ("is_cotrain_instance", "is_lapa_instance", "is_dream_instance", "has_real_action")
_LEAST_NOISE = 0.2


class WorldActionModel(LightningModule):
    def __init__(
        self, state_dim: int = 64, action_dim: int = 32, width: int = 96, depth: int = 2, rate: float = 2e-3
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.rate = rate
        self.words, self.embodiments = nn.Embedding(4096, width), nn.Embedding(1024, width)  # larger ids wrap round
        self.context_in = nn.Linear(len(_FLAGS) + 1, width)
        self.video_in = nn.Linear(2 * _PATCH_WIDTH, width)
        self.state_in = nn.Linear(2 * state_dim, width)
        self.action_in = nn.Linear(2 * action_dim, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.trunk = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.video_out, self.action_out = nn.Linear(width, _PATCH_WIDTH), nn.Linear(width, action_dim)

    def forward(
        self, batch: Batch, first: Tensor, video: Tensor, action: Tensor, sigma: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The velocities (noise minus data) of noisy video [B, tokens, patch] and action [B, A, width]."""
        words = self.words(batch["text"] % self.words.num_embeddings) * batch["text_attention_mask"][..., None]
        if "text_embedding" in batch:
            words = words + functional.adaptive_avg_pool1d(batch["text_embedding"].to(words), words.shape[-1])
        flags = [batch[flag].reshape(-1).to(video) for flag in _FLAGS]
        context = (
            words.sum(dim=1) / batch["text_attention_mask"].sum(dim=1, keepdim=True).clamp_min(1)
            + self.embodiments(batch["embodiment_id"] % self.embodiments.num_embeddings)
            + self.context_in(torch.stack([*flags, sigma.reshape(-1)], dim=1))
        )
        streams = [
            self.video_in(torch.cat([video, first], dim=-1)),
            self.action_in(torch.cat([action, batch["action_mask"].to(action)], dim=-1)),
            self.state_in(torch.cat([batch["state"].to(action), batch["state_mask"].to(action)], dim=-1)),
        ]
        tokens = torch.cat([stream + _position_code(stream) for stream in streams], dim=1) + context[:, None]
        counts = [stream.shape[1] for stream in streams]
        hidden = self.trunk(tokens, mask=_later_blocks(*counts).to(tokens.device))
        video_tokens, action_tokens, _ = hidden.split(counts, dim=1)
        # A small model learns the clean signal far sooner than the noise, and the velocity follows from it.
        clean_video, clean_action = first + self.video_out(video_tokens), self.action_out(action_tokens)
        return (video - clean_video) / sigma, (action - clean_action) / sigma

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Of video and of action, each a mean over what is real."""
        latents = _patches(batch["latents"]) if "latents" in batch else _encode_video(batch["images"])
        latents = latents.to(self.dtype)
        video, action = latents.flatten(1, 2), batch["action"].to(self.dtype)
        first = latents[:, :1].expand_as(latents).flatten(1, 2)
        sigma, video_noise, action_noise = _noise(batch["position"], video, action)
        noisy = [(1 - sigma) * clean + sigma * noise for clean, noise in ((video, video_noise), (action, action_noise))]
        video_velocity, action_velocity = self(batch, first, *noisy, sigma)

        frames = batch["frame_mask"].shape[1]
        per_latent = max(1, (frames - 1) // max(1, latents.shape[1] - 1)) if "latents" in batch else FRAMES_PER_LATENT
        real = batch["frame_mask"][:, ::per_latent][:, : latents.shape[1]]
        video_mask = real.repeat_interleave(_PATCHES, dim=1)[..., None]
        action_mask = batch["action_mask"] & batch["has_real_action"].reshape(-1, 1, 1)
        return (
            _masked_mean((video_velocity - (video_noise - video)) ** 2, video_mask),
            _masked_mean((action_velocity - (action_noise - action)) ** 2, action_mask),
        )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        video, action = self.losses(batch)
        self.log_dict({"loss/video": video, "loss/action": action}, prog_bar=True, batch_size=len(batch["position"]))
        return video + action

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        # A filler, there to keep ranks in step, must weigh nothing. Lightning would round a whole number's mean.
        real: Any = float((batch["position"] >= 0).sum())
        loaders: Any = self.trainer.val_dataloaders
        name = (loaders[dataloader_idx] if isinstance(loaders, list) else loaders).name
        loss = torch.stack(self.losses(batch)).sum()
        self.log(f"loss/validation/{name}", loss, batch_size=real, sync_dist=True, add_dataloader_idx=False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


def _encode_video(images: Tensor) -> Tensor:
    """uint8 [B, T, H, W, 3] to patches in [-1, 1]: [B, latent frames, patches, patch width]."""
    stride = max(1, images.shape[2] // (2 * LATENT_SIZE[0]))
    frames = rearrange(images[:, ::FRAMES_PER_LATENT, ::stride, ::stride], "b t h w c -> (b t) c h w")
    small = functional.adaptive_avg_pool2d(frames.float() / 127.5 - 1, LATENT_SIZE)
    return rearrange(small, "(b t) c (h p) (w q) -> b t (h w) (c p q)", b=len(images), p=PATCH, q=PATCH)


def _patches(latents: Tensor) -> Tensor:
    """[B, C, T, H, W] to the same shape as `_encode_video` gives."""
    size = (_PATCH_WIDTH // 4, 2 * LATENT_SIZE[0] // PATCH, 2 * LATENT_SIZE[1] // PATCH)
    small = functional.adaptive_avg_pool3d(rearrange(latents.float(), "b c t h w -> b t c h w"), size)
    return rearrange(small, "b t c (h p) (w q) -> b t (h w) (c p q)", p=2, q=2)


def _noise(positions: Tensor, video: Tensor, action: Tensor) -> list[Tensor]:
    """The noise level [B, 1, 1] and both noises. Lightning saves no random state, so they follow the position."""
    draws = []
    for position in positions.tolist():
        generator = torch.Generator().manual_seed(position + 1)
        sigma = _LEAST_NOISE + (1 - _LEAST_NOISE) * torch.rand(1, 1, generator=generator)
        draws.append([sigma, *(torch.randn(like.shape[1:], generator=generator) for like in (video, action))])
    return [torch.stack(column).to(video) for column in zip(*draws, strict=True)]


def _later_blocks(video_tokens: int, steps: int, blocks: int) -> Tensor:
    """bool [tokens, tokens]: what a token may not see. A later state gives away the actions that led to it."""
    latents = torch.arange(video_tokens) // _PATCHES
    of_video = (latents - 1).clamp_min(0) * blocks // latents[-1].clamp_min(1)
    block = torch.cat([of_video, torch.arange(steps) * blocks // steps, torch.arange(blocks)])
    return block[None] > block[:, None]


def _position_code(tokens: Tensor) -> Tensor:
    _, count, width = tokens.shape
    angles = torch.arange(count)[:, None] * 1000 ** -torch.linspace(0, 1, width // 2, dtype=torch.float32)
    return torch.cat([angles.sin(), angles.cos()], dim=1).to(tokens)


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    mask = mask.expand_as(values)
    return (values.float() * mask).sum() / mask.sum().clamp_min(1)
