"""A small inverse-dynamics model: from two frames, it says which actions led from one to the other.

`train` fits it to a robot's labelled episodes, and `load` serves it to `cotrain precompute actions`.
"""

import os
from collections.abc import Callable
from itertools import islice

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from cotrain import CotrainStream
from cotrain.recipe.loading import MixtureLike

WEIGHTS = "idm.pt"  # in the working folder
_SIZE = (24, 32)


class InverseDynamics(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, widths: dict[str, int], frame_stride: int) -> None:
        """`widths` are those of the action's parts."""
        super().__init__()
        self.widths, self.frame_stride, width = widths, frame_stride, sum(widths.values())
        self.layers = nn.Sequential(
            *(nn.Conv2d(6, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 32, 4, 2, 1), nn.GELU(), nn.Flatten()),
            *(
                nn.Linear(2 * _SIZE[0] * _SIZE[1], 128),
                nn.LayerNorm(128),
                nn.GELU(),
                nn.Linear(128, frame_stride * width),
            ),
        )
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def forward(self, images: Tensor) -> Tensor:
        """uint8 [B, T, H, W, 3] to actions [B, A, width], in the robot's units."""
        frames = functional.interpolate(images.flatten(0, 1).movedim(3, 1).float(), _SIZE, mode="area") / 127.5 - 1
        frames = frames.unflatten(0, images.shape[:2])
        pairs = torch.cat([frames[:, :-1], frames[:, 1:]], dim=2).flatten(0, 1)
        actions = rearrange(self.layers(pairs), "(b t) (s d) -> b (t s) d", b=len(images), s=self.frame_stride)
        return self.mean + self.spread * actions


def train(recipe: MixtureLike, steps: int = 300, weights: str | os.PathLike[str] = WEIGHTS) -> None:
    """The recipe must have one robot."""
    with CotrainStream(recipe, extras=["raw_state"]) as stream:
        torch.manual_seed(stream.recipe.seed)
        processor = stream.processor()

        def recorded(batch: dict[str, Tensor]) -> Tensor:
            return torch.cat(list(map(torch.from_numpy, processor.decode(batch["action"], batch).values())), 2).float()

        widths = {part.name: part.width or 0 for part in processor.robot.embodiment.action}
        model, some = InverseDynamics(widths, processor.window.frame_stride), recorded(stream.sample_at(range(64)))
        model.mean, model.spread = some.mean(dim=(0, 1)), some.std(dim=(0, 1)) + 1e-6
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps + 1)
        for batch in islice(stream, steps):
            errors = (model(batch["images"]) - recorded(batch)) / model.spread
            optimizer.zero_grad()
            errors[batch["action_mask"].any(dim=2)].square().mean().backward()
            optimizer.step()
            schedule.step()
    torch.save({"widths": widths, "frame_stride": model.frame_stride, "weights": model.state_dict()}, weights)


def load(device: torch.device) -> Callable[[Tensor], dict[str, Tensor]]:
    """The labels get the names under which an embodiment finds its parts."""
    saved = torch.load(WEIGHTS, device, weights_only=True)
    model = InverseDynamics(saved["widths"], saved["frame_stride"]).to(device)
    model.load_state_dict(saved["weights"])
    names, widths = [f"action.{name}" for name in model.widths], list(model.widths.values())
    return lambda images: dict(zip(names, model(images).split(widths, dim=2), strict=True))
