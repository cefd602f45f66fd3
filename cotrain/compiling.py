"""numba's compiler, set as every compiled loop here needs it: free of the GIL, and cached on disk."""

import hashlib
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

log = logging.getLogger(__name__)

Function = Callable[..., Any]


def compiled(**options: Any) -> Callable[[Function], Function]:
    def compile_lazily(function: Function) -> Function:
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(RuntimeError, OSError):  # no writable folder for compiled code: compile in each process
            dispatcher._cache = _OptionalCache(function)
        return dispatcher

    return compile_lazily


class _OptionalCache(FunctionCache):
    """What `cache=True` sets up, except that a full or damaged folder costs only time."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # numba's own method first imports all that it could ever compile, which takes longer than all the rest.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception as error:  # noqa: BLE001 - unpickling damaged bytes can raise anything
            log.info("Compiled code in %s cannot be read (%r); compiling it again.", self.cache_path, error)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # noqa: BLE001 - saving first reads an index, which may be damaged
            _warn_unwritable(self.cache_path, getattr(error, "strerror", None) or type(error).__name__)


class _CheckedFiles:
    """numba's files, with a checksum: it would run damaged machine code, or that of another signature."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: object, data: object) -> None:
        content = dumps((key, data))
        self._files.save(key, (content, hashlib.blake2b(content).digest()))

    def load(self, key: object) -> object:
        if (stored := self._files.load(key)) is None:
            return None
        content, checksum = stored
        if hashlib.blake2b(content).digest() != checksum:
            raise ValueError("wrong checksum")
        stored_key, data = pickle.loads(content)
        return data if stored_key == key else None


@cache
def _warn_unwritable(folder: str, cause: str) -> None:
    log.warning(
        "Compiled code cannot be kept in %s (%s), so each process compiles it again. "
        "Set NUMBA_CACHE_DIR to a writable folder with free space.",
        folder,
        cause,
    )
