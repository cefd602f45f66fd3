"""Make the system's calls on a dataset's files fail, as network storage does."""

import builtins
import os
import random
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from cotrain.storage import retry as retrying


class _Connection:
    def __init__(self, file, check):
        self._file, self._check = file, check

    def read(self, size=-1):
        self._check("read", self._file.name)
        return self._file.read(size)

    def __getattr__(self, name):
        return getattr(self._file, name)


@contextmanager
def failing(root, code, when=lambda call, path: True):
    """`call` is stat, scandir, open or read. Yields the list of those that were made to fail."""
    failed, real_open = [], open

    def check(call, path):
        if isinstance(path, str) and path.startswith(str(root)) and when(call, path):
            failed.append((call, path))
            raise OSError(code, os.strerror(code), path)

    def checked(call, real):
        def run(path=".", *arguments, **options):
            check(call, path)
            result = real(path, *arguments, **options)
            return _Connection(result, check) if real is real_open and str(path).startswith(str(root)) else result

        return run

    with ExitStack() as stack:
        for module, call in ((os, "stat"), (os, "scandir"), (builtins, "open")):
            stack.enter_context(patch.object(module, call, checked(call, getattr(module, call))))
        stack.enter_context(patch.multiple(retrying, FIRST_PAUSE_S=1e-5, _LONGEST_PAUSE_S=1e-4))
        yield failed


def now_and_then(seed):
    """A third of the calls, but never two in a row on one file: "no such file" said twice is an absence."""
    generators, has_failed = {}, defaultdict(bool)

    def when(call, path):
        generator = generators.setdefault(path, random.Random(f"{seed} {os.path.basename(path)}"))  # noqa: PTH119
        has_failed[path] = not has_failed[path] and generator.random() < 0.5
        return has_failed[path]

    return when
