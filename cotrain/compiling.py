"""numba's compiler, set as every compiled loop here needs it: free of the GIL, and cached on disk."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba

Function = Callable[..., Any]


def compiled(**options: Any) -> Callable[[Function], Function]:
    njit = partial(numba.njit, nogil=True, error_model="numpy", **options)

    def compile_lazily(function: Function) -> Function:
        try:
            return njit(cache=True)(function)
        except RuntimeError:  # no folder can be written, so each process compiles for itself
            return njit()(function)

    return compile_lazily
