"""Columns that pass through to the batch as they are stored."""

from collections.abc import Mapping

import numpy as np

from cotrain.formats.protocol import Columns
from cotrain.mixture.extras import Extra
from cotrain.samples.assembly import Sample
from cotrain.steps.masked import Masked
from cotrain.steps.space import Parts


def extra_keys(extras: Mapping[str, Extra], columns: Columns, real_steps: np.ndarray) -> Sample:
    """`columns` are [A, width], by the extra's name. A step is masked where it is padding, absent or null."""
    keys: Sample = {}
    for name, (shape, dtype) in extras.items():
        values, mask = np.zeros((len(real_steps), *shape), dtype), np.zeros(len(real_steps), bool)
        if name in columns:
            mask = real_steps & ~np.isnan(columns[name]).any(axis=1)
            values[mask] = columns[name][mask].reshape(-1, *shape)
        keys |= {f"extras.{name}": values, f"extras_mask.{name}": mask}
    return keys


def raw_state(state: Parts, blocks: int, width: int) -> np.ndarray:
    """float32 [K, width], from parts [K, any]. Padded blocks repeat the last real row, so that they too decode."""
    joined = np.concatenate([np.zeros((blocks, 0)), *state.values()], axis=1)
    return Masked.whole(joined).padded("state", width)[0]
