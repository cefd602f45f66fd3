"""numba's compiler, set as every compiled loop here needs it: free of the GIL, and cached on disk."""

from collections.abc import Callable
from typing import Any

import numba

Function = Callable[..., Any]


def compiled(**options: Any) -> Callable[[Function], Function]:
    def compile_lazily(function: Function) -> Function:
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # no writable folder for compiled code: compile in each process
            return numba.njit(nogil=True, error_model="numpy", **options)(function)

    return compile_lazily
