"""Encoders whose output shows what they were given."""

import os
import signal
import time
from pathlib import Path

import torch

from tests.painted import read_paint

seen = []  # the size of each batch


def pictures(device):
    def encode(images):
        seen.append(len(images))
        pooled = torch.nn.functional.avg_pool3d(images.permute(0, 4, 1, 2, 3).float(), (1, 8, 8))
        return {
            "latents": pooled[:, :, ::4] * float(os.environ.get("ENCODER_GAIN", 1)),
            "paint": torch.from_numpy(read_paint(images[:, :, :24, :32])),  # of the first view of a grid
            "first": pooled[:, :, 0].bfloat16(),
        }

    encode.facts = {"weights": os.environ.get("ENCODER_WEIGHTS", "v1")}
    return encode


def words(device):
    def encode(ids, mask):
        seen.append(len(ids))
        return torch.stack([ids % 251, ids // 251, torch.ones_like(ids)], dim=-1).float()

    return encode


def mortal(device):
    """Slow, and killed after so many batches. Each rank notes its batches in a file."""
    encode, notes = pictures(device), Path(os.environ["ENCODER_NOTES"], os.environ["RANK"])

    def dying(images):
        if len(seen) == int(os.environ.get("ENCODER_LIFE", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(float(os.environ.get("ENCODER_PAUSE_S", 0)))
        notes.write_text(str(len(seen)))
        return encode(images)

    return dying


def listing(device):
    return lambda images: [images]


def infinite(device):
    return lambda images: images / 0
