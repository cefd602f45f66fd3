"""Small operations on arrays: take what callers really pass, and choose a few of many to look at."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cotrain.errors import CotrainError


def flattened(given: object, prefix: str = "") -> dict[str, Any]:
    """Nested keys joined by dots. Lists stay values."""
    if not isinstance(given, Mapping):
        raise CotrainError(f"Expected a dict of arrays by name, not {type(given).__name__}.")
    flat: dict[str, Any] = {}
    for key, value in given.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def as_numpy(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "buif":
        raise CotrainError(f"{name}: expected an array of numbers with rows of one length, got {repr(value)[:60]}.")
    return array


def as_finite(value: Any, name: str) -> np.ndarray:
    """float64."""
    array = as_numpy(value, name).astype(np.float64)
    if not np.isfinite(array).all():
        raise CotrainError(f"{name}: holds NaN or infinity.", "Pass finite numbers.")
    return array


def as_pictures(value: Any, name: str, ranks: tuple[int, ...]) -> np.ndarray:
    """uint8 [..., H, W, 3], with one of the given numbers of axes."""
    array = as_numpy(value, name)
    if array.ndim not in ranks or not array.size or 3 not in (array.shape[-1], array.shape[-3]):
        raise CotrainError(
            f"{name}: shape {list(array.shape)} is not RGB pictures.",
            f"Pass {' or '.join(map(str, ranks))} axes that end in [H, W, 3] or [3, H, W].",
        )
    if array.dtype != np.uint8:
        if array.dtype.kind != "f" or not (array.min() >= -1e-3 and array.max() <= 1 + 1e-3):
            raise CotrainError(
                f"{name}: {array.dtype} from {array.min():g} to {array.max():g}.", "Pass uint8, or floats in [0, 1]."
            )
        array = (array * np.float32(255) + np.float32(0.5)).astype(np.uint8)
    if array.shape[-1] == 3:
        return array
    return np.stack([array[..., channel, :, :] for channel in range(3)], axis=-1)


def evenly(count: int, most: int) -> np.ndarray:
    """int64: up to `most` indices below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
