"""Run DreamZero's model on given noise, or its experiment from a launch line."""

import logging
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch

from cotrain.integrations.dreamzero import apply_fixes
from cotrain.integrations.dreamzero.__main__ import main
from tests.stream.recording import digests

ROUNDING = 2e-3  # half a step of bfloat16, whose kernels differ with the batch size


@contextmanager
def same_noise():
    """Every sample gets the same noise and timesteps, wherever it is in its batch."""

    def drawn(draw, shape):
        return draw((1, *shape[1:]), generator=torch.Generator().manual_seed(0)).repeat_interleave(shape[0], dim=0)

    randint = torch.randint
    with (
        mock.patch("torch.randn_like", lambda like: drawn(torch.randn, like.shape).to(like)),
        mock.patch("torch.randint", lambda low, high, shape: drawn(partial(randint, low, high), shape)),
    ):
        yield


def run(model, *samples, **fixes):
    apply_fixes(model, **fixes)
    with same_noise(), torch.autocast("cpu", torch.bfloat16):
        return model({key: torch.cat([sample[key] for sample in samples]) for key in samples[0]})


def launched(*words):
    """The samples that the model trained on."""
    from groot.vla.model.dreamzero.base_vla import VLA

    samples, forward = [], VLA.forward

    def recording(model, batch):
        samples.extend(digests(batch) if model.training else [])
        return forward(model, batch)

    loggers = [logging.root, *(logging.getLogger(name) for name in list(logging.root.manager.loggerDict))]
    with ExitStack() as stack, mock.patch("sys.argv", ["launch", *words]), mock.patch.object(VLA, "forward", recording):
        for logger in loggers:  # Hydra silences them, for later tests too
            stack.callback(
                vars(logger).update, disabled=logger.disabled, level=logger.level, handlers=logger.handlers[:]
            )
        main()
    return samples


def observation(frames):
    images = np.random.default_rng(frames).integers(256, size=(frames, 48, 64, 3), dtype=np.uint8)
    return {"observation.images.top": images, "observation.state": np.linspace(-1, 1, 6), "task": "grasp the cube"}
