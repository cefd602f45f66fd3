"""hf:// datasets, against a server on loopback."""

import threading

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

from cotrain import CotrainError
from tests.painted import RAW, painted_dataset
from tests.reading.editing import table_path, video_path, write_lines
from tests.reading.expecting import assert_episodes, prompt_of
from tests.reading.hub_server import REPOSITORY, Hub

ADDRESS = f"hf://{REPOSITORY}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        # huggingface_hub reads its environment once, on import.
        settings = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older versions keep a copy
        assert huggingface_hub.hf_hub_url(REPOSITORY, "file").startswith(server.address)
        assert huggingface_hub.HfApi().endpoint == server.address
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "cache"))
        forget_connections()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    forget_connections()


def forget_connections():
    """Sessions keep the settings that they were made with."""
    (getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions)()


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


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_failure_changes_neither_the_revision_nor_an_episode(hub, v2, v3, load, status):
    publish_saying(hub, "v2.1", v2)
    hub.publish("v3.0", v3)
    hub.failures = {part: [status] for part in ("v3.0/meta/info.json", "/tree/", "data/chunk", ".mp4")}
    data = load(ADDRESS)
    assert not any(hub.failures.values())
    assert "pick up the cube" in prompt_of(data)
    assert_episodes(data)
