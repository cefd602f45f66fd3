"""A model for `transformers.Trainer` that writes down what it is given."""

import torch
from transformers import TrainingArguments

from tests.stream.recording import digests


def arguments(folder, **changes):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 8, "save_steps": 2}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return TrainingArguments(str(folder), **quiet | settings | {"learning_rate": 0.1} | changes)


class Model(torch.nn.Module):
    """In training its loss is noisy, as a diffusion model's. In evaluation it is the mean start of the windows."""

    def __init__(self, stop=None, after=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.samples, self.evaluated, self.stop, self.after = [], [], stop, after

    def forward(self, **batch):
        if not self.training:
            self.evaluated.append(batch["position"].tolist())
            return {"loss": batch["frame_index"][:, 0].double().mean(), "noise": torch.rand(())}
        if len(self.samples) == self.after:
            self.stop(self)
        self.samples += digests(batch)
        target = batch["action"].double().mean(dim=(1, 2)) + torch.rand(())
        return {"loss": ((self.weight - target) ** 2).mean().float()}


def fail(model):
    raise InterruptedError
