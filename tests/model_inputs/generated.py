"""Seeded arrays and datasets for the tests of this package."""

import numpy as np

from cotrain.recipe.loading import load_embodiment
from cotrain.steps import Motion
from cotrain.steps.base import Chain
from cotrain.testing import Episode, write_dataset
from tests.painted import FAST

CAMERA = "observation.images.front"


def arrays(text="pick", views=3, frames=2, seed=0, **others):
    """One sample for DreamTransform: two blocks of 24 steps, 14 wide. None removes a key."""
    rng = np.random.default_rng(seed)
    sample = {
        "video": rng.integers(1, 256, (frames, views, 4, 6, 3), np.uint8),
        "state": rng.uniform(-1, 1, (2, 14)),
        "action": rng.uniform(-1, 1, (48, 14)),
        "annotation.task": text,
    }
    return {key: value for key, value in (sample | others).items() if value is not None}


def dataset_of(root, *episodes, task="pick up the cube", cameras=(CAMERA,), size=(16, 16), **options):
    """Each episode is a dict of columns [rows, width]. The pictures are noise."""
    rng = np.random.default_rng(0)
    written = []
    for columns in episodes:
        rows = len(next(iter(columns.values())))
        videos = {key: rng.integers(0, 256, (rows, *size, 3), np.uint8) for key in cameras}
        written.append(Episode(videos, columns, [task] * rows))
    return write_dataset(root, written, encoding=FAST, **options)


def motion_columns(seed=0, rows=30, state=3, action=3):
    rng = np.random.default_rng(seed)
    return {"observation.state": rng.normal(size=(rows, state)), "action": rng.normal(size=(rows, action))}


def arm(**keys):
    """An embodiment whose one part, `arm`, is the whole of the usual two columns."""
    parts = {"state": [{"name": "arm", "column": "observation.state"}], "action": [{"name": "arm", "column": "action"}]}
    return {"name": "arm", **parts, **keys}


def embodiment_of(parts, steps=(), action=None, **keys):
    """`parts` maps a name to its width, or to its keys. The action has the state's parts unless given."""

    def listed(given):
        return [{"name": name, **({"width": one} if isinstance(one, int) else one)} for name, one in given.items()]

    return load_embodiment({"state": listed(parts), "action": listed(action or parts), "steps": list(steps), **keys})


def chain_of(parts, *steps, action=None):
    return Chain.bind(embodiment_of(parts, steps, action))


def random_motion(chain, rng, blocks=3, steps=4):
    space = chain.spaces[0]
    return Motion(
        {name: rng.uniform(-1, 1, (blocks, part.width)) for name, part in space.state.items()},
        {name: rng.uniform(-1, 1, (blocks, steps, part.width)) for name, part in space.action.items()},
    )


def first(batch):
    return {key: value[0].numpy() for key, value in batch.items()}
