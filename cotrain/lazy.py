"""Attributes that are made on first use: a package's public names, and an object's dear values."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import Any, TypeVar

Value = TypeVar("Value")


def lazy_attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `homes` gives each name's module within cotrain."""

    def attribute(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"cotrain.{homes[name]}"), name)

    return attribute


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """As from Python 3.12 on, with no lock.

    In 3.11 all instances share one, so threads that fetch wait for each other, and a fork may inherit it for good.
    """

    def __init__(self, func: Callable[[Any], Value]) -> None:
        super().__init__(func)
        self.lock = nullcontext()
