"""The cache of compiled code may cost time, but never a result."""

import resource
import subprocess
import sys

import numba
import pytest

from cotrain.compiling import compiled


def double(value):
    return 2 * value


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def loads_from_cache():
    function = compiled()(double)
    assert function(21) == 42
    return bool(function.stats.cache_hits)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_damaged_files_are_replaced(tmp_path, pattern):
    assert [loads_from_cache(), loads_from_cache()] == [False, True]
    (path,) = tmp_path.rglob(pattern)
    sound = path.read_bytes()
    middle = len(sound) // 2
    for damaged in (b"", sound[:middle], sound[:middle] + b"\xff" * 8 + sound[middle + 8 :]):
        path.write_bytes(damaged)
        assert [loads_from_cache(), loads_from_cache()] == [False, True]


def test_a_full_disk(caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        assert not loads_from_cache()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Set NUMBA_CACHE_DIR" in caplog.text


def test_cached_code_runs_without_the_rest_of_the_compiler(tmp_path):
    """Importing that would double the time that a worker takes to start."""
    (script := tmp_path / "script.py").write_text(
        "import sys, numpy as np; from cotrain.compiling import compiled\n"
        "def total(size): return np.ones(size).sum()\n"
        "print(compiled()(total)(3), 'numba.typed.typeddict' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, script], text=True).split() for _ in range(2)]
    assert runs == [["3.0", "True"], ["3.0", "False"]]
