"""Users' own changes to a finished sample, which training and serving both make."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, listing, nearest
from cotrain.recipe.sample_format import TransformEntry

Transform = Callable[..., Any]
Registered = TypeVar("Registered", bound=Transform)

_REGISTERED: dict[str, Transform] = {}


def register_transform(name: str) -> Callable[[Registered], Registered]:
    """A decorator that lets a recipe list a function or a class under `transforms`.

    A function is called as `function(sample, rng, **settings)`. A class is made from the settings, and then
    called as `instance(sample, rng)`. Either returns the new sample. `rng` is a NumPy generator in training, and None
    in validation and serving.
    """

    def register(transform: Registered) -> Registered:
        # It may register again, as when a notebook cell is rerun.
        known = _name_of(_REGISTERED.get(name, transform))
        if known != _name_of(transform):
            raise CotrainError(f"The transform {name!r} is already {known}.", "Choose another name.")
        _REGISTERED[name] = transform
        return transform

    return register


@dataclass(frozen=True)
class Transforms:
    """Those that a recipe lists, in order."""

    listed: tuple[tuple[str, Transform, dict[str, Any]], ...] = ()  # name, function or class, and settings

    @classmethod
    def of(cls, entries: Sequence[TransformEntry]) -> Self:
        transforms = cls(tuple(_found(entry.transform, entry.model_extra or {}) for entry in entries))
        transforms._calls  # noqa: B018 - so that a class refuses bad settings now
        return transforms

    @cached_property
    def _calls(self) -> list[tuple[str, Any]]:
        return [
            (name, transform(**settings) if inspect.isclass(transform) else partial(transform, **settings))
            for name, transform, settings in self.listed
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Each process makes its own instances, which may hold what cannot be pickled."""
        return {"listed": self.listed}

    def __call__(self, sample: dict[str, Any], seed: int | None = None) -> dict[str, Any]:
        """A seed means training. Each transform has its own generator, so that one's draws never move another's."""
        for number, (name, transform) in enumerate(self._calls):
            rng = None if seed is None else np.random.default_rng([seed, number])
            try:
                result = transform(dict(sample), rng)
            except KeyError as error:
                if error.args == ("images",) and "latents" in sample:
                    raise CotrainError(
                        f"The transform {name!r} asks for `images`, and with `precomputed.latents` a sample has none.",
                        "Change the pictures in an encoder of your own, or train without stored latents.",
                    ) from error
                raise
            if not isinstance(result, Mapping) or "text" not in result:
                given = f"a dict of {listing(result)}" if isinstance(result, Mapping) else type(result).__name__
                raise CotrainError(
                    f"The transform {name!r} returned {given}.", "Return the whole sample, as in `sample | {...}`."
                )
            sample = dict(result)
        return sample


def _found(name: str, settings: dict[str, Any]) -> tuple[str, Transform, dict[str, Any]]:
    if name not in _REGISTERED:
        hint = f"; did you mean {nearest(name, _REGISTERED)!r}?" if _REGISTERED else "."
        raise CotrainError(
            f"There is no transform {name!r}{hint}",
            "First import the module that registers it (`cotrain --import MODULE ...`).",
        )
    transform = _REGISTERED[name]
    is_class, signature = inspect.isclass(transform), inspect.signature(transform)
    try:
        signature.bind(*(() if is_class else ("sample", "rng")), **settings)
    except TypeError as error:
        raise CotrainError(
            f"The transform {name!r} takes {signature}: {error}.", "Fix its settings in the recipe."
        ) from None
    return name, transform, settings


def _name_of(transform: Transform) -> str:
    named = transform if hasattr(transform, "__qualname__") else type(transform)
    return f"{named.__module__}.{named.__qualname__}"
