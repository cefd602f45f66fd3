"""The block cache stays within its limit, and never gives a wrong block."""

import hashlib
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.storage.block_cache import BLOCK_BYTES, BlockCache, Connection, block_cache

CONTENT = np.random.default_rng(0).bytes(300 * BLOCK_BYTES + 17)
LIMIT = 9_000_000  # two sets

WRITER = """
import hashlib, itertools, sys
from pathlib import Path
from cotrain.storage.block_cache import BlockCache
cache = BlockCache(Path(sys.argv[1]), int(sys.argv[2]))
for step in itertools.count():
    key = hashlib.md5(b"%d" % (step * int(sys.argv[3]) % 401)).digest()
    assert cache.get(key) in (None, key * 4096)
    cache.put(key, key * 4096)
    if step == 500:
        print(flush=True)
"""


def key_of(number):
    return hashlib.md5(b"%d" % number).digest()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def sound_blocks(cache, count):
    """How many of these it has, having checked each."""
    found = {key: block for key in map(key_of, range(count)) if (block := cache.get(key)) is not None}
    assert all(block == key * 4096 for key, block in found.items())
    return len(found)


@pytest.fixture
def connect(monkeypatch, tmp_path):
    monkeypatch.setenv("COTRAIN_BLOCK_CACHE", str(tmp_path))

    def make(version="v1", delay_s=0):
        def read_range(start, stop):
            time.sleep(delay_s)
            make.requests.append(stop - start)
            return CONTENT[start:stop]

        return Connection(version, len(CONTENT), read_range)

    make.requests = []
    return make


def test_four_processes_that_are_killed_leave_it_sound_and_within_its_limit(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path, str(LIMIT)]
    writers = [subprocess.Popen([*command, str(stride)], stdout=subprocess.PIPE) for stride in (1, 3, 7, 11)]
    try:
        for writer in writers:
            assert writer.stdout.readline() == b"\n"
            assert size_of(tmp_path) <= LIMIT
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL] * 4
    assert sound_blocks(BlockCache(tmp_path, LIMIT), 401) > 100
    assert LIMIT * 0.9 < size_of(tmp_path) <= LIMIT


def test_damaged_and_cut_files_give_no_wrong_block(tmp_path):
    cache, rng = BlockCache(tmp_path, LIMIT), np.random.default_rng(0)
    for key in map(key_of, range(100)):
        cache.put(key, key * 4096)
    for path in tmp_path.glob("*.set"):
        content = np.fromfile(path, np.uint8)
        content[[*rng.integers(0, 2048, 10), *rng.integers(0, len(content), 10)]] ^= 1
        content[:-100_000].tofile(path)
    assert 40 < sound_blocks(cache, 100) < 90


def test_a_full_disk_costs_requests_and_one_warning(connect, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES // 2, limits[1]))
    try:
        with caplog.at_level("WARNING"):
            read = connect().read()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read == connect().read() == CONTENT
    assert sum(connect.requests) > 1.9 * len(CONTENT)
    assert caplog.text.count("cannot be written") == 1


def test_a_cache_that_cannot_be_made_is_no_error(connect, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COTRAIN_BLOCK_CACHE", str(tmp_path / "file"))
    assert connect().read(100) == CONTENT[:100]


def test_what_is_in_use_stays_and_a_lower_limit_frees_the_rest(tmp_path):
    cache = BlockCache(tmp_path, LIMIT)
    for key in map(key_of, range(400)):
        cache.put(key, key * 4096)
        assert cache.get(key_of(0))
    assert cache.get(key_of(1)) is None
    assert sound_blocks(BlockCache(tmp_path, LIMIT / 2), 400) == 64
    assert size_of(tmp_path) <= LIMIT / 2


@pytest.mark.parametrize("limit", ["20GB", "0", "-1", "nan", "inf"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, limit):
    monkeypatch.setitem(os.environ, "COTRAIN_BLOCK_CACHE_GB", limit)
    with pytest.raises(CotrainError, match=f"COTRAIN_BLOCK_CACHE_GB is '{limit}'"):
        block_cache()


def test_any_range_is_read_right(connect):
    rng, connection = np.random.default_rng(0), connect()
    for _ in range(300):
        start, size = int(rng.integers(len(CONTENT) + 9)), int(2 ** rng.uniform(0, 21))
        start, size = (one - one % BLOCK_BYTES if rng.random() < 0.2 else one for one in (start, size))
        connection.seek(start)
        assert connection.read(size) == CONTENT[start : start + size]


def test_a_range_is_one_request_once_and_again_for_another_version(connect):
    for version in ("v1", "v1", "v2"):
        (connection := connect(version)).seek(10 * BLOCK_BYTES + 5)
        connection.read(4 * BLOCK_BYTES)
    assert connect.requests == [5 * BLOCK_BYTES] * 2


def test_a_walk_in_small_steps_takes_few_requests_and_at_most_twice_its_bytes(connect):
    connection = connect()
    for _ in range(200):
        connection.read(BLOCK_BYTES // 2)
    assert len(connect.requests) == 8
    assert sum(connect.requests) <= 200 * BLOCK_BYTES


def test_threads_that_want_one_range_make_one_request(connect):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: connect(delay_s=0.1).read(99_999), range(4))) == {CONTENT[:99_999]}
    assert len(connect.requests) == 1
