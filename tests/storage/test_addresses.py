"""Buckets and fsspec's addresses: listing, writing, settings and messages."""

import functools
import json
import subprocess
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from cotrain.errors import CotrainError, Outage
from cotrain.formats.detect import open_dataset
from cotrain.recipe.loading import load_mixture
from cotrain.storage.addresses import delete_file, storage_at, write_file
from scripts.benchmarks.proxy import s3_error
from tests.formats.clip_files import clip_bytes, write_files
from tests.s3_server import KEY, SECRET


@pytest.fixture
def folder(s3):
    s3.put(f"{(address := f'{s3.bucket()}/folder')}/a", b"content")
    return address


def headers_seen(s3):
    seen = []
    s3.proxy.intercept = lambda request: seen.append(request.headers)
    return seen


@pytest.mark.parametrize("kind", ["folder", "s3", "memory"])
def test_files_are_written_listed_read_and_deleted(s3, tmp_path, kind):
    root = {"folder": str(tmp_path), "s3": s3.bucket(), "memory": "memory://written"}[kind]
    storage, name = storage_at(address := f"{root}/é d", 0), "in/50% + #1.bin"
    assert (storage.names(), storage.has(name)) == ([], False)
    for content in (b"", b"one", b"two"):
        write_file(address, name, content, 0)
        assert storage.file(name).read_bytes() == storage.opened(name).file(name).read_bytes() == content
    assert storage.names() == storage.names("in") == [name]
    assert storage.opened(name).has("in")
    delete_file(address, name, 0)
    delete_file(address, name, 0)
    assert storage.names() == []


def test_a_long_listing_is_whole_although_its_pages_fail(s3, monkeypatch):
    monkeypatch.setattr("cotrain.storage.bucket._PAGE", 6)
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "6")
    names = [*(f"deep/{a}/{b}" for a in "ab" for b in range(7)), *(f"flat/{a:02d}" for a in range(19)), "top"]
    root = s3.bucket()
    for name in [*names, "", "deep/", "deep/a/", "flat/"]:  # consoles mark folders so
        s3.put(f"{root}/d/{name}", b"" if name[-1:] in "/" else b"1")
    s3.put(f"{root}/d2/other", b"1")
    s3.proxy.fault_share = 0.5
    assert storage_at(f"{root}/d/", 9).names() == names
    assert len(s3.proxy.faults) >= 3
    assert any("start-after" in one.path for one in s3.proxy.served)


def test_a_listing_that_resumes_from_a_folder_s_marker_names_each_file_once(s3, monkeypatch):
    monkeypatch.setattr("cotrain.storage.bucket._PAGE", 7)
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "7")
    names, root, failures = [*"abcde", "f.txt", "f/1", "g"], s3.bucket(), [s3_error(503, "SlowDown")]
    for name in [*names, "f/"]:
        s3.put(f"{root}/{name}", b"" if name == "f/" else b"1")
    s3.proxy.intercept = lambda request: failures.pop() if failures and "continuation" in request.path else None
    assert storage_at(root, 9).names() == names
    assert not failures


def test_an_object_s_name_is_not_taken_for_the_store_s_words(s3, folder):
    s3.put(f"{folder}/redirect", b"content")
    storage = storage_at(folder, 0).opened("a")
    s3.proxy.intercept = lambda _: s3_error(503, "SlowDown")
    with pytest.raises(Outage, match="answered 503 SlowDown"):
        storage.file("redirect").read_bytes()


def test_ranks_that_start_together_make_the_requests_of_one(s3, folder):
    program = (
        "import sys; from cotrain.storage import addresses, bucket; print(flush=True); input();"
        "print(addresses.storage_at(sys.argv[1], 0).opened('a').file('a').read_bytes().decode())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", program, folder], **pipes) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.communicate()[0] for rank in ranks] == ["content\n"] * 4
    assert len(s3.proxy.served) == 2


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(s3, folder, monkeypatch, tmp_path):
    settings = f"endpoint_url = {s3.proxy.endpoint}\nregion = eu-west-3\naws_secret_access_key = {SECRET}"
    (config := tmp_path / "config").write_text(f"[profile lab]\n{settings}\naws_access_key_id = OLD\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "DEFAULT_REGION", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    signatures = []

    def expire(request):
        signatures.append(request.headers["Authorization"])
        config.write_text(config.read_text().replace("OLD", KEY))
        return s3_error(400, "ExpiredToken") if "OLD" in signatures[-1] else None

    s3.proxy.intercept = expire
    assert storage_at(folder, 5).names() == ["a"]
    assert [("OLD" in one, KEY in one, "/eu-west-3/" in one) for one in signatures] == [(1, 0, 1), (0, 1, 1)]


def test_the_environment_gives_a_profile_its_region_and_not_a_stale_token(s3, folder, monkeypatch, tmp_path):
    (keys := tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    seen = headers_seen(s3)
    assert storage_at(folder, 0).names() == ["a"]
    assert "/eu-north-1/" in seen[0]["Authorization"]
    assert "security-token" not in seen[0]["Authorization"]


def test_with_no_credentials_a_request_is_unsigned_and_a_refusal_says_so(s3, folder, monkeypatch):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.delenv(f"AWS_{name}")
    seen = headers_seen(s3)
    assert storage_at(folder, 0).names() == ["a"]
    assert "Authorization" not in seen[0]
    s3.proxy.intercept = lambda _: s3_error(403, "AccessDenied")
    with pytest.raises(Outage, match="refused a request with no credentials: 403 AccessDenied"):
        storage_at(folder, 0).names()


def test_a_bucket_in_another_region_is_followed(s3):
    s3.client.create_bucket(Bucket="far", CreateBucketConfiguration={"LocationConstraint": "ap-south-1"})
    s3.put("s3://far/a", b"content")

    def redirect(request):
        if "/ap-south-1/" not in request.headers["Authorization"]:
            return 301, [("x-amz-bucket-region", "ap-south-1")], s3_error(301, "PermanentRedirect")[2]
        return None

    s3.proxy.intercept = redirect
    assert storage_at("s3://far", 5).names() == ["a"]


def test_google_s_client_reads_the_part_of_its_interface_that_is_s3_s(s3, folder, monkeypatch):
    account = {"gcs_base_url": s3.proxy.endpoint, "disable_oauth": True}
    account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    s3.client.put_object_acl(Bucket=folder.split("/")[2], Key="folder/a", ACL="public-read")
    assert storage_at(folder.replace("s3:", "gs:"), 0).opened("a").file("a").read_bytes() == b"content"


def test_a_zip_is_read_in_place(s3, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "all.zip", "w") as file:
        file.writestr("clips/a.mp4", clip_bytes(0))
        file.writestr("clips/a.txt", "wave")
    assert open_dataset(f"zip://clips::{archive}").reader().index.lengths.tolist() == [20]
    with pytest.raises(CotrainError, match="takes no pattern"):
        open_dataset(f"zip://c*::{archive}")


def test_links_are_followed_through_fsspec(tmp_path):
    write_files(tmp_path, {"far/a": b"longer than the name of its link" * 9, "in/b": b"1"})
    for name, target in {"a": "../far/a", "folder": "../far", "nowhere": "absent"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    storage = storage_at(f"file://{tmp_path}/in", 0).opened("a")
    assert storage.names() == ["a", "b", "folder/a"]
    assert storage.file("a").read_bytes() == (tmp_path / "far/a").read_bytes()
    (tmp_path / "in/self").symlink_to(".")
    with pytest.raises(Outage, match="leads in a circle"):
        storage_at(f"file://{tmp_path}/in", 0).names()


def test_a_connection_that_has_dropped_is_made_again():
    class Dropping(MemoryFileSystem):
        protocol, is_connected = "dropping", True

        def ls(self, *arguments, **options):
            if not self.is_connected:
                raise EOFError
            return []

    fsspec.register_implementation("dropping", Dropping, clobber=True)
    Dropping().is_connected = False
    with pytest.raises(Outage, match="EOFError"):
        storage_at("dropping://a", 0).names()
    assert storage_at("dropping://a", 0).names() == []


def test_a_web_server_s_error_is_not_taken_for_a_missing_file(s3, tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if self.path.endswith("busy") else super().send_head()

    (tmp_path / (name := "é 50% #1")).write_text("content")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        storage = storage_at(f"http://127.0.0.1:{server.server_port}", 0)
        assert (storage.opened(name).file(name).read_bytes(), storage.has("b")) == (b"content", False)
        with pytest.raises(Outage, match="status 503"):
            storage.has("busy")
        server.shutdown()


def test_a_list_may_name_its_videos_by_address_but_not_above_itself(s3, folder):
    s3.put(f"{folder}/a.mp4", clip_bytes(0))
    s3.put(f"{folder}/list.csv", f"video,caption\n{folder}/a.mp4,wave\n".encode())
    s3.put(f"{folder}/lists/up.csv", b"video,caption\n../a.mp4,wave\n")
    assert open_dataset(f"{folder}/list.csv").reader().index.lengths.tolist() == [20]
    with pytest.raises(CotrainError, match="outside the list's folder"):
        open_dataset(f"{folder}/lists/up.csv")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("s3://absent/a", "has no such bucket"),
        ("{}/absent", "there is nothing at this address"),
        ("{}/a", "nor a file of a known format"),
        ("{}", "not a dataset in a known format"),
        ("s3://*/a", "names no one bucket"),
        ("s3://two words/a", "no URL can be made"),
        ("s4://bucket/a", "this kind of address is not known"),
        ("webdav://host/a", "fsspec lacks a package"),
    ],
)
def test_a_wrong_address_is_explained(folder, address, message):
    with pytest.raises(CotrainError, match=message):
        open_dataset(address.format(folder), retry_seconds=0)


def test_a_stray_line_break_an_unknown_profile_and_a_missing_extra_are_named(folder, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY}\n")
    with pytest.raises(Outage, match="a credential holds a line break"):
        open_dataset(folder, retry_seconds=0)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(Outage, match=r"profile \(absent\) could not be found"):
        open_dataset(folder, retry_seconds=0)
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(CotrainError, match=r"needs botocore.*cotrain\[s3\]"):
        open_dataset(folder)


@pytest.mark.parametrize(
    "address",
    [
        "s3://KEY:hush/hush@bucket/a",
        "sftp://me@lab.org:hush@host/a",
        "zip://a::ftp://me:hush@host/a",
        "ftp://me:hush@host/a",
        "https://hush@host/a",
        "az://box/a?sv=1&sig=hush",
        "${AT}",
    ],
)
def test_an_address_that_holds_a_credential_is_refused_without_repeating_it(address, monkeypatch):
    monkeypatch.setenv("AT", "s3://KEY:hush@bucket/a")
    entries = [{"path": address}, {"path": "a", "exclude_episodes": address}]
    for recipe in (address, {"statistics": {"file": address}}, *({"datasets": [entry]} for entry in entries)):
        with pytest.raises(CotrainError, match="holds a password, a token or a query") as caught:
            load_mixture(recipe)
        assert "hush" not in str(caught.value)


def test_ports_accounts_revisions_and_patterns_are_no_credentials():
    paths = ["http://host:80/a@b", "abfs://box@me.dfs.core.windows.net/a", "hf://o/n@v2", "s3://b/day=1/run_?/x=2"]
    paths += ["zip://a::sftp://me@host/a.zip", "zip://a::abfs://box@me.dfs.core.windows.net/a", "github://o:n@main/a"]
    assert [entry.path for entry in load_mixture({"datasets": paths}).datasets] == paths
