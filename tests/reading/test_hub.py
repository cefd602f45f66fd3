"""hf:// datasets, against a server on loopback."""

import json
import logging
import pickle
import shutil
import socket
import traceback

import pytest
from huggingface_hub import constants, file_download, scan_cache_dir

from cotrain import CotrainError, CotrainStream, cache
from cotrain.cli.stats import stats
from cotrain.errors import Outage
from cotrain.formats.detect import matching_datasets, open_dataset
from cotrain.storage import hub_requests
from cotrain.storage import retry as retrying
from cotrain.storage.hub import Place
from tests.formats.clip_files import write_files
from tests.formats.hdf5_files import film, numbers, write_episode
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import RAW, painted_dataset
from tests.reading.editing import table_path, video_path, write_lines
from tests.reading.expecting import assert_episodes, assert_same_batch, prompt_of, warnings_with
from tests.reading.hub_server import REPOSITORY, SIGNATURE, forget_connections

ADDRESS = f"hf://{REPOSITORY}"
TOKEN = "hf_ThisMustStaySecret"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["downloaded", "streamed"])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_PAUSE_S", 0.001)


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    forget_connections()


def publish_saying(hub, revision, root):
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": f"revision {revision}"}])
    return hub.publish(revision, root)


def test_only_the_episodes_and_cameras_in_use_are_downloaded(hub, tmp_path, small_data):
    root = painted_dataset(tmp_path / "painted", (20, 20, 20), cameras=2)
    hub.publish("v2.1", root)
    data = small_data({"path": ADDRESS, "episodes": [0, 2], "embodiment": RAW | {"views": ["front"]}})
    expected = [
        str(path_of(root, episode).relative_to(root)) for path_of in (table_path, video_path) for episode in (0, 2)
    ]
    assert sorted(name for name in hub.downloaded if not name.startswith("meta/")) == expected
    requests = hub.requests
    assert_episodes(data, [0, 2])
    assert hub.requests == requests


def test_the_newest_format_tag_is_the_default(hub, v2, v3, load):
    for revision in ("main", "v2.0", "v2.1"):
        publish_saying(hub, revision, v2)
    assert "revision v2.1" in prompt_of(load(ADDRESS))
    hub.publish("v3.0", v3)
    data = load(ADDRESS)
    assert "pick up the cube" in prompt_of(data)
    assert_episodes(data)


def test_a_revision_can_be_named(hub, v2, load, small_data):
    commits = {revision: publish_saying(hub, revision, v2) for revision in ("main", "v2.1", "refs/pr/3", "old")}
    assert "revision main" in prompt_of(small_data({"path": ADDRESS, "revision": "main"}))
    assert "revision refs/pr/3" in prompt_of(load(f"{ADDRESS}@refs/pr/3"))
    assert "revision old" in prompt_of(load(f"{ADDRESS}@{commits['old']}"))


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (ADDRESS, "none of the format tags .*revision: main"),
        (f"{ADDRESS}@absent", "has no revision 'absent'"),
        ("hf://owner/absent", "hf://owner/absent: .*HF_TOKEN"),
        ("hf://painted", "Write hf://owner/name"),
    ],
)
def test_refusals(hub, v2, load, address, message):
    hub.publish("main", v2)
    with pytest.raises(CotrainError, match=message):
        load(address)


@pytest.mark.parametrize("revision", ["v2.1", "v3.0"])
def test_offline_once_cached(hub, originals, small_data, monkeypatch, revision):
    hub.publish(revision, originals[revision])
    entry = {"path": ADDRESS, "episodes": [0, 1], "embodiment": RAW}
    small_data(entry)
    go_offline(monkeypatch)
    requests = hub.requests
    assert_episodes(small_data(entry))
    assert hub.requests == requests


def test_offline_what_is_not_cached_is_an_error_and_no_fault(hub, v2, small_data, monkeypatch):
    hub.publish("v2.1", v2)
    small_data({"path": ADDRESS, "episodes": [0]})
    go_offline(monkeypatch)
    with pytest.raises(CotrainError, match=r"episode_000001\.parquet is not in the cache.*HF_HUB_OFFLINE"):
        small_data(ADDRESS)


def test_a_file_that_the_repository_lacks_is_a_fault_of_its_episode(hub, v2, load):
    video_path(v2, 2).unlink()
    hub.publish("v2.1", v2)
    data = load(ADDRESS)
    assert_episodes(data)
    with pytest.raises(CotrainError, match=r"episode_000002\.mp4: the file is missing"):
        data.sample(0, 2, 0)


@both_ways
@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_failure_changes_neither_the_revision_nor_an_episode(hub, v2, v3, small_data, status, stream):
    publish_saying(hub, "v2.1", v2)
    publish_saying(hub, "v3.0", v2)
    open_dataset(ADDRESS)  # so that the caches have an older commit of the same tag to fall back on
    hub.publish("v3.0", v3)
    hub.page_size = 4
    parts = ("v3.0/meta/info.json", "expand=", "cursor=4", *(["data/chunk", ".mp4"] if stream else [".mp4?"]))
    hub.failures = {part: [status] * (1 + stream) for part in parts}
    data = small_data({"path": ADDRESS, "embodiment": RAW, "stream": stream})
    assert not any(hub.failures.values())
    assert "pick up the cube" in prompt_of(data)
    assert_episodes(data)


@pytest.mark.parametrize(("status", "cause"), [(429, "answers 429"), (502, "answers 502")])
def test_a_lasting_failure_is_named_although_an_older_commit_is_cached(hub, v2, status, cause):
    hub.publish("v2.1", v2)
    open_dataset(ADDRESS)
    hub.failures = {"v3.0": [status] * 100}
    with pytest.raises(Outage, match=cause):
        open_dataset(ADDRESS, retry_seconds=0.01)


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=240'}, {"Retry-After": "240"}])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, v2, monkeypatch, headers):
    hub.publish("v2.1", v2)
    hub.failures, slept = {"v3.0": [(429, headers)]}, []
    monkeypatch.setattr(hub_requests.time, "sleep", slept.append)
    open_dataset(ADDRESS, retry_seconds=10)
    assert 240 <= sum(slept) < 241
    hub.failures = {"v3.0": [(429, headers)]}
    with retrying.without_waiting(), pytest.raises(Outage, match="rate limit"):
        open_dataset(ADDRESS, retry_seconds=10)
    assert sum(slept) < 241


def test_offline_a_streamed_dataset_keeps_its_tag_although_others_are_cached(hub, v2, v3, monkeypatch):
    hub.publish("v2.1", v2)
    hub.publish("main", v2)
    commit = hub.publish("v3.0", v3)
    for address, stream in ((f"{ADDRESS}@main", False), (f"{ADDRESS}@v2.1", False), (ADDRESS, True)):
        open_dataset(address, stream=stream)
    go_offline(monkeypatch)
    tags = [(tag, "meta/info.json") for tag in ("v3.0", "v2.1")]
    assert Place.of(ADDRESS, None, tags, 0).commit == commit


def test_a_recipe_may_name_a_file_on_the_hub(hub, v2, small_data):
    (v2 / "bad.yaml").write_text("[1]")
    hub.publish("main", v2)
    assert_episodes(small_data({"path": v2, "embodiment": RAW, "exclude_episodes": f"{ADDRESS}/bad.yaml"}), [0, 2])
    for name, message in {"absent.yaml": "no such file", "b*.yaml": "one whole file"}.items():
        with pytest.raises(CotrainError, match=message):
            small_data({"path": v2, "exclude_episodes": f"{ADDRESS}/{name}"})


def test_without_a_connection_the_downloaded_commit_is_used_with_a_warning(hub, v2, monkeypatch, caplog):
    commit = hub.publish("v2.1", v2)
    open_dataset(ADDRESS)
    assert [set(one.refs) for one in next(iter(scan_cache_dir(constants.HF_HUB_CACHE).repos)).revisions] == [{"v2.1"}]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            hub.address, f"http://127.0.0.1:{deaf.getsockname()[1]}"
        )
        for module in (constants, file_download):  # older versions keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert len(open_dataset(ADDRESS, retry_seconds=0).ids) == 3
        assert warnings_with(caplog, f"v2.1 is taken to be commit {commit}")
        with pytest.raises(Outage, match=r"no whole answer from the Hub.*HF_HUB_OFFLINE"):
            open_dataset(f"{ADDRESS}@main", retry_seconds=0)


def test_streaming_downloads_nothing_and_survives_cuts_and_lapsed_signatures(hub, v3, small_recipe, monkeypatch):
    monkeypatch.setattr(hub_requests, "_WORTH_LOCATING_BYTES", 0)
    hub.publish("v3.0", v3)
    hub.failures = {".mp4?": ["cut"] * 2, ".parquet?": ["cut"] * 2}
    streamed = CotrainStream(small_recipe({"path": ADDRESS, "stream": True}))
    assert not any(hub.failures.values())
    assert not list(hub_requests.repository_folder(REPOSITORY).glob("snapshots/*/*"))
    hub.signature = "Signature=new"
    monkeypatch.setenv("COTRAIN_CACHE", f"{cache.cache_folder()} 2")
    requests = hub.requests
    assert_same_batch(next(streamed), next(CotrainStream(small_recipe(v3))))
    assert any("Signature=new" in path for _, path in hub.log[requests:])


@pytest.fixture(scope="module")
def collection(originals, tmp_path_factory):
    """A repository with a dataset of each format, and the entry that each needs."""
    root = tmp_path_factory.mktemp("collection")
    for version, name in (("v2.1", "old"), ("v3.0", "new")):
        shutil.copytree(originals[version], root / "robots" / name)
    columns = [(film(number, 14), numbers(number, 14, 14), numbers(number, 14, 14), "wipe") for number in range(2)]
    write_rlds(root / "bridge/1.0.0", [simple_episode(*one) for one in columns])
    (root / "rig").mkdir()
    for number, one in enumerate(columns):
        write_episode(root / f"rig/episode_{number}.hdf5", {"top": one[0]}, *one[1:])
    write_files(
        root, {"clips/a.mp4": 0, "clips/a.txt": "wave", "lists/b.mp4": 1, "lists/b.csv": "video,caption\nb.mp4,nod"}
    )
    return root


@both_ways
@pytest.mark.parametrize(
    ("path", "entry"),
    [("robots/*", {}), ("bridge/1.0.0", {"fps": 10}), ("rig", {"fps": 10}), ("clips", {}), ("lists/b.csv", {})],
)
def test_any_format_in_any_folder_gives_what_it_gives_from_disk(hub, collection, small_recipe, path, entry, stream):
    hub.publish("main", collection)
    hub.publish_files("v2.1", {"README.md": b"a tag of its own, which says nothing of a format"})
    from_disk = CotrainStream(small_recipe({"path": f"{collection}/{path}", **entry}, batch_size=4))
    from_hub = CotrainStream(small_recipe({"path": f"{ADDRESS}/{path}", "stream": stream, **entry}, batch_size=4))
    assert from_hub.dataset_names == from_disk.dataset_names
    assert sum("/tree/" in path or "/resolve/main" in path for _, path in hub.log) == 2
    next(from_disk)
    from_hub.load_state_dict(from_disk.state_dict())
    assert_same_batch(next(pickle.loads(pickle.dumps(from_hub))), next(from_disk))


def test_a_repository_of_another_format_is_read_from_main(hub, collection):
    hub.publish("main", collection / "clips")
    hub.publish_files("v2.0", {"README.md": b"its second release"})
    assert len(open_dataset(ADDRESS).ids) == 1


@pytest.mark.parametrize("pattern", ["*", "**", "robots/**", "*/[no]*", "rig/*_1.hdf5", "**/*.csv", "absent/*"])
def test_a_glob_matches_what_it_does_on_disk(hub, collection, pattern):
    hub.publish("main", collection)
    on_disk = [path.replace(str(collection), ADDRESS) for path in matching_datasets(f"{collection}/{pattern}", 0)]
    assert matching_datasets(f"{ADDRESS}/{pattern}", 0) == on_disk


@pytest.mark.parametrize(
    ("revision", "address"),
    [
        ("old", f"{ADDRESS}/robots/old@old"),
        ("old", f"hf://datasets/{REPOSITORY}@old/robots/old/"),
        ("refs/pr/3", f"{ADDRESS}@refs/pr/3/robots/o*"),
        ("work/branch", f"{ADDRESS}/robots/o*@work/branch"),
    ],
)
def test_a_folder_and_a_revision_in_one_address(hub, collection, revision, address):
    hub.publish(revision, collection)
    [path] = matching_datasets(address, 0) or [address]
    assert open_dataset(path).location == f"{ADDRESS}/robots/old"


def test_a_branch_with_a_slash_is_no_folder_online_or_offline(hub, v2, monkeypatch):
    hub.publish("work/branch", v2)
    assert open_dataset(f"{ADDRESS}@work/branch").location == ADDRESS
    go_offline(monkeypatch)
    assert open_dataset(f"{ADDRESS}@work/branch").location == ADDRESS


def test_an_absent_folder_or_commit_is_named(hub, collection):
    hub.publish("main", collection)
    with pytest.raises(CotrainError, match=r"robots/odl: there is no such folder.*has: new, old"):
        open_dataset(f"{ADDRESS}/robots/odl")
    with pytest.raises(CotrainError, match=f"has no commit {'0' * 40}"):
        open_dataset(ADDRESS, "0" * 40)


def test_a_long_list_of_files_is_asked_for_once(hub, v2):
    commit, hub.page_size = hub.publish("v2.1", v2), 2
    for _ in range(2):
        assert open_dataset(ADDRESS).format.storage.names() == sorted(hub.revisions[commit][1])
    pages = [path for _, path in hub.log if "/tree/" in path]
    assert len(pages) == len(set(pages)) > 5


@both_ways
def test_stats_fetches_no_video_and_fills_the_shared_cache(hub, v2, small_recipe, tmp_path, monkeypatch, stream):
    hub.publish("v2.1", v2)
    recipe = small_recipe({"path": ADDRESS, "stream": stream}, shared_cache=str(tmp_path / "shared"))
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    stats(str(path))
    assert not [path for _, path in hub.log if ".mp4" in path]
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "another machine"))
    hub.log.clear()
    CotrainStream(recipe)
    assert not [path for _, path in hub.log if "/tree/" in path or "episode_000002.parquet" in path]


@both_ways
def test_a_resumed_run_uses_its_checkpoints_commit(hub, v2, tmp_path, small_recipe, caplog, stream):
    caplog.set_level(logging.INFO, "cotrain")
    first, recipe = hub.publish("v2.1", v2), small_recipe({"path": ADDRESS, "stream": stream}, batch_size=4)
    next(run := CotrainStream(small_recipe(ADDRESS, batch_size=4)))
    state, expected = json.loads(json.dumps(run.state_dict())), next(run)
    assert state["commits"] == {ADDRESS: first}
    assert warnings_with(caplog, f"{ADDRESS}@v2.1 is commit {first}") and first in repr(run)

    second = hub.publish("v3.0", painted_dataset(tmp_path / "grown", (20,) * 4, version="v3.0"))
    hub.log.clear()
    assert_same_batch(next(CotrainStream(recipe, state=state)), expected)
    assert not [path for _, path in hub.log if first not in path and "Signature" not in path]

    next(resumed := CotrainStream(recipe))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert_same_batch(next(resumed), expected)
    assert warnings_with(caplog, f"is now commit {second}. The run goes on with its checkpoint's, {first}")

    with pytest.raises(CotrainError, match="episodes: 3 -> 4"):
        CotrainStream(small_recipe({"path": ADDRESS, "revision": second}, batch_size=4), state=state)
    with pytest.raises(CotrainError, match="episodes: 3 -> 4"):  # a state of the first release has no commit
        CotrainStream(recipe, state={key: value for key, value in state.items() if key != "commits"})


def test_a_downloaded_file_that_is_cut_is_no_fault_of_the_dataset(hub, v2, load):
    commit = hub.publish("v2.1", v2)
    data = load(ADDRESS)
    video_path(hub_requests.repository_folder(REPOSITORY) / "snapshots" / commit, 2).write_bytes(b"cut")
    with pytest.raises(Outage, match=r"the downloaded copy has 3 bytes.*Delete .*blobs"):
        data.sample(0, 2, 0)


@both_ways
def test_the_token_goes_to_the_hub_and_nowhere_else(hub, v2, small_recipe, monkeypatch, tmp_path, caplog, stream):
    caplog.set_level(logging.DEBUG, "cotrain")
    monkeypatch.setattr(hub_requests, "_WORTH_LOCATING_BYTES", 1000)
    hub.publish("v2.1", v2)
    hub.token, said = TOKEN, []
    recipe = small_recipe({"path": ADDRESS, "stream": stream}, on_error={"retry_seconds": 0})

    def refusal():
        with pytest.raises(Outage) as raised:
            CotrainStream(recipe)
        said.extend(traceback.format_exception(raised.value))
        return str(raised.value)

    assert "401, without a token" in refusal()
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}Lapsed")
    assert "401, with a token: Invalid credentials" in refusal()
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\vx")  # which an HTTP library quotes as it refuses it
    refusal()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.failures = {".mp4?": [403] * 100}
    assert "403" in refusal()
    hub.failures = {}
    next(run := CotrainStream(recipe))
    kept = [path.read_bytes() for path in (tmp_path / "cache").rglob("*.npz")]
    everything = repr([said, caplog.text, run, run.recipe.model_dump(), run.state_dict(), pickle.dumps(run), kept])
    assert TOKEN not in everything and SIGNATURE not in everything
    assert hub.tokens_elsewhere == 0


def test_a_worker_streams_with_the_token_of_its_environment(hub, v2, small_recipe, monkeypatch):
    hub.publish("v2.1", v2)
    hub.token = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with CotrainStream(small_recipe({"path": ADDRESS, "stream": True}, batch_size=8, num_workers=1)) as streamed:
        assert_same_batch(next(streamed), next(CotrainStream(small_recipe(v2, batch_size=8))))
