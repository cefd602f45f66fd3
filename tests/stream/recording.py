"""A model that writes down what it is given, and the stream that it should have been given."""

import hashlib
from itertools import chain, count, islice

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def _bytes(tensor):
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy().tobytes()


def digests(batch):
    """Each sample as its position and a hash of every tensor, pixels included."""
    rows = range(len(batch["position"]))
    contents = (b"".join(_bytes(batch[key][row]) for key in sorted(batch)) for row in rows)
    hashes = (hashlib.blake2b(content, digest_size=8).hexdigest() for content in contents)
    return [f"{position} {digest}" for position, digest in zip(batch["position"].tolist(), hashes, strict=True)]


def batches_of(data, how_many, **ranks):
    """The next batches, across epochs."""
    loader = data.train_dataloader(**ranks)
    return list(islice(chain.from_iterable(loader for _ in count()), how_many))


def stream_of(data, batches, **ranks):
    return [sample for batch in batches_of(data, batches, **ranks) for sample in digests(batch)]


def workers():
    """This process's living worker processes."""
    alive = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "cotrain.loader.worker" in child.cmdline()]


def trainer_with(*callbacks, **flags):
    saves = any(hasattr(callback, "dirpath") for callback in callbacks)
    return Trainer(**{**QUIET, "enable_checkpointing": saves, **flags}, callbacks=list(callbacks))


class TrainingRecorder(LightningModule):
    """`steps` has the samples of each optimizer step."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.steps = {}

    @property
    def samples(self):
        return [sample for step in self.steps.values() for sample in step]

    def training_step(self, batch, batch_idx):
        self.steps.setdefault(self.global_step, []).extend(digests(batch))
        return ((self.weight - batch["action"].double().mean(dim=(1, 2))) ** 2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Recorder(TrainingRecorder):
    """`evaluated` has the loader, dataset, episode and start of each held-out window, and fillers."""

    def __init__(self):
        super().__init__()
        self.evaluated = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        starts, real = batch["frame_index"][:, 0], batch["position"] >= 0
        if not self.trainer.sanity_checking:
            rows = torch.stack([batch["dataset_index"], batch["episode_index"], starts], dim=1)
            self.evaluated += [[dataloader_idx, *row] for row in rows.tolist()]
        mean = ((starts + 1.0) * real).sum() / real.sum().clamp(min=1)
        # Lightning rounds the mean over ranks of a whole-number batch size down, so it is given a float.
        self.log("start", mean, batch_size=float(real.sum()), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["episode_index"]
