"""An object's dear values, made on first use."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """As from Python 3.12 on, with no lock.

    In 3.11 all instances share one, so threads that fetch wait for each other, and a fork may inherit it for good.
    """

    def __init__(self, func: Callable[[Any], Value]) -> None:
        super().__init__(func)
        self.lock = nullcontext()
