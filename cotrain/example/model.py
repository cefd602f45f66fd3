"""A small flow-matching world-action model: from a frame, a prompt and the state, it denoises actions and video.

Each block sees only its own first frame and state, so the model is causal by block and trains as it will act.
Average pooling stands in for a video encoder, and a bag of token embeddings for a text encoder.
"""

from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional

Batch = dict[str, Tensor]

SIZE = (24, 32)  # that frames are pooled to
FRAMES = 2  # that it imagines for a block
_PATCH = 4
_PATCH_WIDTH = 3 * _PATCH**2
_FEATURES = 20
_SHARPNESS = 30
_FLAGS = ("is_lapa_instance", "is_dream_instance", "is_cotrain_instance")
_NOISE_SHIFT = 10  # towards high noise, where the prediction must come from the observation


class WorldActionModel(LightningModule):
    block_steps: Tensor
    action_masks: Tensor

    def __init__(
        self, state_dim: int = 64, action_dim: int = 32, width: int = 160, depth: int = 2, rate: float = 2.5e-3
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.rate = rate
        self.words = nn.EmbeddingBag(1024, 32, mode="sum")  # larger ids wrap round
        self.embodiments = nn.Embedding(1024, 16)
        self.features = nn.Linear(3, _FEATURES, bias=False)
        self.queries = nn.Linear(32, _FEATURES)
        self.context = _mlp(8 + 2 * state_dim + 32 + 16 + len(_FLAGS), width, width, depth)
        self.actions = _mlp(action_dim + width + 2, width, action_dim, depth)
        self.patches = nn.Linear((FRAMES + 1) * _PATCH_WIDTH, width // 2)
        self.patch_codes = nn.Parameter(torch.randn(SIZE[0] * SIZE[1] // _PATCH**2, width // 2))
        self.motion = nn.Linear(action_dim + width + 1, width // 2)
        self.video = nn.Sequential(nn.GELU(), nn.Linear(width // 2, FRAMES * _PATCH_WIDTH))
        # An observation does not say how long or wide the action is, so these are remembered from training.
        self.register_buffer("block_steps", torch.tensor(1))
        self.register_buffer("action_masks", torch.zeros(1024, action_dim, dtype=torch.bool))

    def observe(self, batch: Batch, first: Tensor) -> Tensor:
        """[B·K, width], from each block's first frame [B·K, h, w, 3], its state and the prompt."""
        is_word = batch["text_attention_mask"].to(first)
        words = self.words(batch["text"] % self.words.num_embeddings, per_sample_weights=is_word)
        words = words / is_word.sum(dim=1, keepdim=True).clamp_min(1).sqrt()
        if "text_embedding" in batch:
            words = words + functional.adaptive_avg_pool1d(batch["text_embedding"].to(words).mean(1), words.shape[1])
        flags = torch.stack([batch[flag] for flag in _FLAGS], dim=1).to(words)
        robot = self.embodiments(batch["embodiment_id"] % self.embodiments.num_embeddings)
        blocks = batch["state"].shape[1]
        words, robot, flags = (values.repeat_interleave(blocks, dim=0) for values in (words, robot, flags))

        # Each feature finds a place in the picture, and the prompt chooses among those.
        places = _places(_SHARPNESS * self.features.weight, first)
        keypoints = torch.einsum("nf,nfp->np", self.queries(words), places) * 0.1
        state = torch.cat([2 * batch["state"].to(words), 0.1 * batch["state_mask"].to(words)], dim=2).flatten(0, 1)
        # The scales let the places and the state, which decide the action, lead at the start of training.
        return self.context(torch.cat([keypoints, state, 0.1 * words, 0.3 * robot, flags], dim=1))

    def clean_action(self, context: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        """From noisy actions [N, steps, width] at the levels [N, 1, 1]. The flow's velocity follows from it."""
        count, steps, _ = noisy.shape
        times = torch.linspace(-2, 2, steps).to(noisy)[:, None].expand(count, -1, -1)
        given = torch.cat([context[:, None], sigma], dim=2).expand(-1, steps, -1)
        return self.actions(torch.cat([(1 - sigma) * noisy, given, times], dim=2))

    def clean_video(self, context: Tensor, first: Tensor, action: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        """Likewise from noisy patches [N, patches, FRAMES · patch], given the first frame's and the actions."""
        motion = self.motion(torch.cat([context, action.mean(dim=1), sigma[:, 0]], dim=1))
        hidden = self.patches(torch.cat([(1 - sigma) * noisy, first], dim=2)) + self.patch_codes + motion[:, None]
        return first.repeat(1, 1, FRAMES) + 0.1 * self.video(hidden)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Of video and of action, each a mean over what is real."""
        blocks = batch["state"].shape[1]
        first, future = _block_frames(batch, self.dtype)
        video = _patches(future)
        action, action_mask = (_by_block(batch[key], blocks) for key in ("action", "action_mask"))
        action = action.to(self.dtype)
        sigma, video_noise, action_noise = _noise(batch["position"], blocks, video, action)

        context = self.observe(batch, first)
        denoised_action = self.clean_action(context, action.lerp(action_noise, sigma) * action_mask, sigma)
        noisy_video = video.lerp(video_noise, sigma)
        denoised_video = self.clean_video(context, _patches(first[:, None]), action, noisy_video, sigma)

        real_frames = _by_block(_evenly(batch["frame_mask"], blocks)[:, 1:], blocks)
        frame_errors = ((denoised_video - video) ** 2).unflatten(2, (FRAMES, -1)).mean(dim=(1, 3))
        has_action = batch["has_real_action"].reshape(-1, 1, 1).repeat_interleave(blocks, dim=0)
        action_errors = (denoised_action - action) ** 2
        return _masked_mean(frame_errors, real_frames), _masked_mean(action_errors, action_mask & has_action)

    @torch.no_grad()
    def predict(self, inputs: Batch, *, with_video: bool = False, sampler_steps: int = 2) -> Any:
        """Normalised actions [B, steps, width], from what `Processor.encode` gives or for each block of a batch.

        `with_video`, it is a pair: the actions, and the frames that it expects them to lead to, uint8 [B, T, h, w, 3].
        """
        inputs = {key: value.to(self.device) for key, value in inputs.items() if isinstance(value, Tensor)}
        size, blocks = inputs["state"].shape[:2]
        is_window = "action" in inputs
        first = _block_frames(inputs, self.dtype)[0] if is_window else _pooled(_canvases(inputs)[:, -1], self.dtype)
        context, first = self.observe(inputs, first), _patches(first[:, None])
        mask = self.action_masks[inputs["embodiment_id"] % len(self.action_masks)].repeat_interleave(blocks, dim=0)

        generator = torch.Generator().manual_seed(0)
        action = torch.randn(len(first), int(self.block_steps), mask.shape[1], generator=generator).to(first)
        video = torch.randn(*first.shape[:2], FRAMES * _PATCH_WIDTH, generator=generator).to(first)
        levels = _shifted(torch.linspace(1, 0, sampler_steps + 1)).tolist()
        for level, lower in pairwise(levels):  # Euler's method
            sigma = first.new_full((len(first), 1, 1), level)
            clean = self.clean_action(context, action * mask[:, None], sigma) * mask[:, None]
            action = clean.lerp(action, lower / level)
            if with_video:
                video = self.clean_video(context, first, clean, video, sigma).lerp(video, lower / level)
        action = action.reshape(size, -1, action.shape[2])
        return (action, _pictures(video, size)) if with_video else action

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.block_steps.fill_(batch["action"].shape[1] // batch["state"].shape[1])
        robots = batch["embodiment_id"] % len(self.action_masks)
        self.action_masks.index_put_((robots,), batch["action_mask"].any(dim=1), accumulate=True)
        video, action = self.losses(batch)
        self.log_dict({"loss/video": video, "loss/action": action}, prog_bar=True, batch_size=len(batch["position"]))
        return video + action

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        trainer: Any = self.trainer
        loaders = trainer.val_dataloaders
        name = (loaders[dataloader_idx] if isinstance(loaders, list) else loaders).name
        # A filler, there to keep ranks in step, must weigh nothing.
        means = {f"loss/validation/{name}": (sum(self.losses(batch)), (batch["position"] >= 0).sum())}
        if hasattr(trainer.datamodule, "stream"):
            self.block_steps.fill_(batch["action"].shape[1] // batch["state"].shape[1])
            for part, errors in trainer.datamodule.stream.action_errors(self.predict(batch), batch).items():
                means[f"error/{name}/{part}"] = errors.nanmean().nan_to_num(), errors.isfinite().sum()
        for key, (mean, count) in means.items():
            weight: Any = float(count)  # Lightning would round the mean of whole numbers
            self.log(key, mean, batch_size=weight, sync_dist=True, add_dataloader_idx=False)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.rate, betas=(0.9, 0.95), fused=True)
        # A schedule that does not depend on the run's length, so that a run can be made longer.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.03 + 1 / (1 + (step / 310) ** 6))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _mlp(inputs: int, width: int, outputs: int, depth: int) -> nn.Sequential:
    sizes = [inputs, *[width] * (depth - 1)]
    hidden = [layer for size in sizes for layer in (nn.Linear(size, width), nn.LayerNorm(width), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def _places(features: Tensor, frames: Tensor) -> Tensor:
    """[N, F, 8]: where each of the features [F, 3] is strongest in each quarter of the frames [N, h, w, 3]."""
    quarters = rearrange(frames, "n (a h) (b w) c -> n (a b) c (h w)", a=2, b=2)
    weights = (features @ quarters).softmax(dim=3)
    grid = torch.cartesian_prod(*(torch.linspace(-3, 3, side // 2) for side in SIZE))
    return rearrange(weights @ grid.to(weights), "n q f xy -> n f (q xy)")


def _evenly(frames: Tensor, blocks: int) -> Tensor:
    """Of [B, T, ...], the first and then `FRAMES` for each block."""
    return frames[:, torch.arange(blocks * FRAMES + 1) * (frames.shape[1] - 1) // (blocks * FRAMES)]


def _by_block(values: Tensor, blocks: int) -> Tensor:
    return rearrange(values, "b (k n) ... -> (b k) n ...", k=blocks)


def _block_frames(batch: Batch, dtype: Any) -> tuple[Tensor, Tensor]:
    """Each block's first frame [B·K, h, w, 3], and those that follow [B·K, FRAMES, h, w, 3]."""
    size, blocks = batch["state"].shape[:2]
    if "latents" in batch:
        frames = functional.adaptive_avg_pool3d(_evenly(batch["latents"].transpose(1, 2), blocks).float(), (3, *SIZE))
        frames = frames.movedim(2, -1)
    else:
        frames = _pooled(_evenly(_canvases(batch), blocks).flatten(0, 1), dtype).unflatten(0, (size, -1))
    return frames[:, :-1:FRAMES].flatten(0, 1).to(dtype), _by_block(frames[:, 1:], blocks).to(dtype)


def _canvases(batch: Batch) -> Tensor:
    return batch["images"] if "images" in batch else rearrange(batch["view_images"], "b v t h w c -> b t h (v w) c")


def _pooled(images: Tensor, dtype: Any) -> Tensor:
    """uint8 [N, H, W, 3] to [N, h, w, 3] in [-1, 1]."""
    small = functional.interpolate(images.movedim(3, 1).cpu(), SIZE, mode="bilinear", antialias=True)
    return small.movedim(1, 3).to(images.device, dtype) / 127.5 - 1


def _patches(frames: Tensor) -> Tensor:
    return rearrange(frames, "n t (h p) (w q) c -> n (h w) (t p q c)", p=_PATCH, q=_PATCH)


def _pictures(patches: Tensor, size: int) -> Tensor:
    sides = {"b": size, "h": SIZE[0] // _PATCH, "p": _PATCH, "q": _PATCH, "c": 3}
    frames = rearrange(patches, "(b k) (h w) (t p q c) -> b (k t) (h p) (w q) c", **sides)
    return ((frames + 1) * 127.5).clamp(0, 255).to(torch.uint8)


def _shifted(uniform: Tensor) -> Tensor:
    return _NOISE_SHIFT * uniform / (1 + (_NOISE_SHIFT - 1) * uniform)


def _noise(positions: Tensor, blocks: int, video: Tensor, action: Tensor) -> list[Tensor]:
    """The level [B·K, 1, 1] and both noises. Lightning saves no random state, so they follow the position."""
    draws = []
    for position in positions.tolist():
        generator = torch.Generator().manual_seed(position + 1)
        sigma = _shifted(torch.rand(blocks, 1, 1, generator=generator))
        draws.append([sigma, *(torch.randn(blocks, *like.shape[1:], generator=generator) for like in (video, action))])
    return [torch.cat(column).to(video) for column in zip(*draws, strict=True)]


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values.float() * mask).sum() / mask.sum().clamp_min(1)
