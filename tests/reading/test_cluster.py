"""Setting up once for many ranks and machines, and going on after an interruption."""

import json
import os
import re
import threading
from functools import partial

import numpy as np
import pytest

from cotrain import CotrainError, CotrainStream, cache
from cotrain.formats import reader as portions
from cotrain.formats.lerobot.format import LeRobot
from cotrain.formats.rlds import shard
from cotrain.loader.set_up import map_in_workers
from cotrain.parallel import current_map, spread
from cotrain.statistics.summary import QUANTILES, summarize
from cotrain.testing import write_dataset
from scripts.benchmarks.proxy import s3_error
from tests.formats.hdf5_files import film, numbers
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import FAST, painted_episode
from tests.reading.editing import edit_table, table_path
from tests.reading.expecting import assert_same_batch, warnings_with
from tests.reading.hub_server import REPOSITORY
from tests.stream.launching import PROGRAMS, Job

EPISODES = 8


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Its texts come back in later episodes, and one table is cut."""
    episodes = [painted_episode(number, 14 + number, task=f"task {number * 2 % 5}") for number in range(EPISODES)]
    root = write_dataset(tmp_path_factory.mktemp("cluster") / "painted", episodes, encoding=FAST)
    table_path(root, 1).write_bytes(b"PAR1")
    return root


@pytest.fixture
def on_a_new_machine(tmp_path, monkeypatch):
    count = iter(range(100))
    return lambda: monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / f"machine {next(count)}"))


class Killed(Exception):
    pass


@pytest.fixture
def tables(monkeypatch):
    """The episodes whose tables are read. A set-up is killed once it has read as many as `tables.most`."""

    class Read(list):
        most = None

    read, real = Read(), LeRobot.tables

    def counted(self, episodes, *arguments):
        if len(read) == read.most:
            raise Killed
        read.extend(episodes.tolist())
        return real(self, episodes, *arguments)

    monkeypatch.setattr(LeRobot, "tables", counted)
    return read


@pytest.fixture
def recipe(small_recipe, root):
    embodiment = {
        "state": [{"name": "a", "column": "observation.state"}],
        "action": [{"name": "a", "column": "action"}],
    }
    return lambda path=root, entry=None, **keys: small_recipe(
        {"path": str(path), "embodiment": embodiment, **(entry or {})}, on_error={"max_skip_fraction": 1}, **keys
    )


def test_four_ranks_make_no_more_requests_than_one(hub, root, recipe, tmp_path):
    hub.publish("v2.1", root)
    address = f"hf://{REPOSITORY}"
    recipes = {"streamed": recipe(address, {"stream": True}), "downloaded": recipe(address), "disk": recipe()}
    recipes["pooled"] = recipe(num_workers=2)
    (path := tmp_path / "recipes.json").write_text(json.dumps(recipes | {"odd": recipe()}))
    with Job(PROGRAMS / "set_up_on_ranks.py", path) as job:
        code, output = job.finish()
    assert code == 0, output
    reports = [json.loads(path.with_name(f"set-up-{rank}.json").read_text()) for rank in range(4)]

    def requests(name, ranks):
        first, last = (hub.log.index(("GET", f"/{end}/{name}/{ranks}")) for end in ("begin", "end"))
        # huggingface_hub makes requests of its own, once for each of its caches.
        return sorted(one for one in hub.log[first + 1 : last] if not re.match(r"/api/(?!datasets/)", one[1]))

    assert requests("streamed", 4) == requests("streamed", 1) != []
    # Each machine needs its own copy of a download, but the commit and the list of files are asked for once.
    alone, together = requests("downloaded", 1), requests("downloaded", 4)
    assert max(together.count(one) / alone.count(one) for one in together) == 2
    assert sum("/tree/" in path or "/v3.0/" in path for _, path in together) == 2
    for name in recipes:
        alone, ranks = reports[0]["alone"][name], [report["together"][name] for report in reports]
        assert [rank["state"] for rank in ranks] == [alone["state"]] * 4
        assert [sample for rank in ranks for sample in rank["samples"]] == alone["samples"]
        assert alone["tables"] == 2 * EPISODES
        own, *others = (rank["tables"] for rank in ranks)
        assert (own < EPISODES if name == "pooled" else own == 2 * EPISODES) and not any(others)
    assert all("absent" in report["together"]["odd"] for report in reports)


@pytest.mark.parametrize("killed_after", [4, EPISODES + 4], ids=["indexing", "statistics"])
def test_a_killed_set_up_goes_on_from_where_it_was(
    recipe, tables, on_a_new_machine, tmp_path, monkeypatch, killed_after
):
    on_a_new_machine()
    unbroken = CotrainStream(recipe()).state_dict()
    monkeypatch.setattr(portions, "_FEWEST_EPISODES", 2)
    monkeypatch.setattr(cache, "_DRAFT_INTERVAL_S", 0)
    monkeypatch.setattr(cache, "_DRAFT_TIME_SHARE", np.inf)
    shared = recipe(shared_cache=str(tmp_path / "shared"))
    on_a_new_machine()
    tables[:], tables.most = [], killed_after
    with pytest.raises(Killed):
        CotrainStream(shared)
    on_a_new_machine()
    tables.most = None
    assert CotrainStream(shared).state_dict() == unbroken
    assert tables == [*range(EPISODES)] * 2
    assert not list((tmp_path / "shared").glob("*draft*/*"))


def test_a_shared_cache_is_filled_from_what_a_machine_has_and_is_never_trusted_blindly(
    recipe, tables, on_a_new_machine, tmp_path, caplog
):
    on_a_new_machine()
    expected = CotrainStream(recipe()).sample_at(range(4))
    shared = recipe(shared_cache=str(folder := tmp_path / "shared"))

    def tables_read_on_a_new_machine():
        on_a_new_machine()
        tables.clear()
        stream = CotrainStream(shared)
        count = len(tables)
        assert_same_batch(stream.sample_at(range(4)), expected)
        return count

    CotrainStream(shared)
    assert tables_read_on_a_new_machine() == 0
    [index], [statistics] = folder.glob("index-*/*"), folder.glob("statistics-*/*")
    index.write_bytes(statistics.read_bytes())  # sound, but not this entry
    statistics.write_bytes(statistics.read_bytes()[:-100])
    assert tables_read_on_a_new_machine() == 2 * EPISODES
    assert len(warnings_with(caplog, f"{folder}/")) == 2
    assert tables_read_on_a_new_machine() == 0


def test_a_bucket_keeps_the_index_of_a_bucket(s3, root, recipe, tables, on_a_new_machine, tmp_path, monkeypatch):
    shared = recipe(s3.upload(root), shared_cache=f"{s3.bucket()}/index")
    on_a_new_machine()
    state = CotrainStream(shared).state_dict()
    on_a_new_machine()
    monkeypatch.setenv("COTRAIN_BLOCK_CACHE", str(tmp_path / "other blocks"))
    tables.clear()
    s3.proxy.reset()
    assert CotrainStream(shared).state_dict() == state
    assert tables == [] and "PUT" not in {request.method for request in s3.proxy.served}

    on_a_new_machine()
    s3.proxy.intercept = lambda request: "/index/" in request.path and s3_error(403, "AccessDenied")
    with pytest.raises(CotrainError, match=r"`shared_cache`: s3://.*refuse"):
        CotrainStream(shared, on_error={"retry_seconds": 0})
    with pytest.raises(CotrainError, match="holds a password") as refusal:
        CotrainStream(shared, shared_cache="s3://key:secret@bucket/index")
    assert "secret" not in str(refusal.value)


def test_no_shard_is_walked_again_on_a_new_machine(small_recipe, on_a_new_machine, tmp_path, monkeypatch):
    episodes = [
        simple_episode(film(number, 14), numbers(number, 14, 4), numbers(number, 14, 4), "wipe") for number in range(4)
    ]
    entry = {"path": write_rlds(tmp_path / "shards", episodes), "fps": 10}
    on_a_new_machine()
    expected = CotrainStream(small_recipe(entry)).sample_at(range(40))
    CotrainStream(shared := small_recipe(entry, shared_cache=str(tmp_path / "shared")))
    on_a_new_machine()
    monkeypatch.delattr(shard, "records")
    monkeypatch.delattr(shard, "picture_edges")
    assert_same_batch(CotrainStream(shared).sample_at(range(40)), expected)


def test_a_changed_table_is_not_served_from_the_shared_cache(v2, small_recipe, on_a_new_machine, tmp_path):
    shared = small_recipe(v2, shared_cache=str(tmp_path / "shared"))
    before = CotrainStream(shared).sample(0, 0, 0)
    edit_table(table_path(v2, 1), {"action": [[100.0] * 4] * 20})
    on_a_new_machine()
    after = CotrainStream(shared).sample(0, 0, 0)
    assert not np.array_equal(after["action"], before["action"])
    on_a_new_machine()
    assert_same_batch(after, CotrainStream(small_recipe(v2)).sample(0, 0, 0))


def test_a_shared_cache_that_cannot_be_written_is_one_warning(recipe, tmp_path, caplog):
    (tmp_path / "file").touch()
    CotrainStream(recipe(shared_cache=str(tmp_path / "file/shared")), on_error={"retry_seconds": 0})
    assert len(warnings_with(caplog, "`shared_cache` cannot be written")) == 1


def test_a_shared_cache_in_a_dataset_is_refused(root, recipe):
    with pytest.raises(CotrainError, match="inside the dataset"):
        CotrainStream(recipe(shared_cache=str(root / "meta/cache")))
    assert not (root / "meta/cache").exists()


def in_workers(count):
    return cache.setting(current_map, partial(map_in_workers, count, threading.RLock()))


def test_portions_go_to_worker_processes_and_come_back_in_order():
    def negated(item):
        if item == "bad":
            raise CotrainError("bad input.")
        return -item, os.getpid()

    with in_workers(2):
        results, processes = zip(*spread(negated, range(7)), strict=True)
        with pytest.raises(CotrainError, match="bad input"):
            list(spread(negated, ["bad", 1]))
    assert results == tuple(range(0, -7, -1))
    assert len(set(processes) - {os.getpid()}) == 2


def drifting_rows(portion, remarks):
    """Three streams: one that fits, one that overflows at once, and one that does late. They grow, so passes recur."""
    rng = np.random.default_rng(portion)
    remarks.add((portion,))
    for _ in range(3):
        for name, rows in (("small", 5), ("middling", 60), ("large", 700)):
            yield name, rng.normal(size=(rows, 2)) * (1 + portion**3)


def test_statistics_have_the_same_bits_on_any_ranks_and_after_any_kill(on_a_new_machine, monkeypatch):
    monkeypatch.setattr(cache, "_DRAFT_INTERVAL_S", 0)
    monkeypatch.setattr(cache, "_DRAFT_TIME_SHARE", np.inf)
    sizes, memory = [1] * 12, 25_000

    def flat(read, draft=None):
        summaries, remarks = summarize(read, sizes, memory, draft)
        assert remarks == {(portion,) for portion in range(12)}
        return {f"{name}.{key}": values for name, summary in summaries.items() for key, values in summary.items()}

    expected = flat(drifting_rows)
    chunks = [chunk for portion in range(12) for chunk in drifting_rows(portion, set())]
    for name in ("small", "middling", "large"):
        rows = np.concatenate([rows for own, rows in chunks if own == name])
        exact, found = np.quantile(rows, list(QUANTILES.values()), 0), [expected[f"{name}.{key}"] for key in QUANTILES]
        assert (np.abs(found - exact) <= (name != "small") * 1e-3 * (exact[-1] - exact[0])).all()
        np.testing.assert_allclose([expected[f"{name}.mean"], expected[f"{name}.std"]], [rows.mean(0), rows.std(0)])
    with in_workers(2):
        assert_same_batch(flat(drifting_rows), expected)

    on_a_new_machine()
    calls = []

    def killed_every_third_time(portion, remarks):
        calls.append(portion)
        if len(calls) % 3 == 0:
            raise Killed
        return drifting_rows(portion, remarks)

    for _ in range(100):
        try:
            found = cache.cached_resumably("trial", "key", lambda draft: flat(killed_every_third_time, draft))
            break
        except Killed:
            continue
    assert_same_batch(found, expected)
    assert calls.count(11) > 1  # so a later pass was interrupted too
