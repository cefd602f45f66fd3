"""Training from an S3 server that is 50 ms away: waiting, bytes, outages, and four ranks on one cache.

It starts SeaweedFS from a `weed` on PATH. With --endpoint, it uses that plain HTTP server and the keys in
AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and fills a bucket named cotrain-benchmark there.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cache
from itertools import islice
from pathlib import Path

import av
import boto3
import numpy as np
import psutil
from proxy import Proxy
from running import parser
from seaweed import KEY, SECRET, Seaweed

BUCKET, DELAY_S, SAMPLES_A_SECOND, FIRST_BATCHES = "cotrain-benchmark", 0.05, 9, 16
FAULT_SHARE, AWAY_S, SMALL_CACHE_GB = 0.05, 30, 0.03
PARTS = ("speed", "faults", "messages", "ranks")


def loop(path: str, tokenizer: str, samples: int, step_s: float = 0.0, pause: bool = False, **keys: object) -> None:
    """In a process of its own. Prints a line once it is set up, and at the end what it saw."""
    from cotrain import CotrainStream

    began, hasher, waits, cpu_s, windows = time.time(), hashlib.blake2b(), [], [], []
    entry = {"path": path, "embodiment": "oxe_droid"}
    with CotrainStream(datasets=[entry], tokenizer=tokenizer, batch_size=1, **keys) as stream:
        print(flush=True)
        if pause:
            input()
        asked, first = time.time(), None
        for batch in islice(stream, samples):
            waits.append((came := time.time()) - asked)
            first = first or came
            cpu_s.append(time.process_time())
            windows.append([int(batch["episode_index"]), *batch["frame_index"][0, [0, -1]].tolist()])
            for value in () if step_s else batch.values():
                hasher.update(value.contiguous().numpy())
            time.sleep(max(0.0, came + step_s - time.time()))
            asked = time.time()
        seen = {"waits": waits, "cpu_s": cpu_s, "windows": windows, "digest": hasher.hexdigest()}
        seen["skips"] = stream.metrics.skips
    times = first and {"first_s": first - began, "with_imports_s": first - psutil.Process().create_time()}
    print(json.dumps(seen | (times or {})))


class Bench:
    def __init__(self, given: argparse.Namespace, scratch: Path, endpoint: str, server: Seaweed | None) -> None:
        self.given, self.scratch, self.server, self.proxy = given, scratch, server, Proxy(endpoint, DELAY_S)
        self.s3 = boto3.client("s3", endpoint_url=endpoint)
        with suppress(self.s3.exceptions.BucketAlreadyOwnedByYou, self.s3.exceptions.BucketAlreadyExists):
            self.s3.create_bucket(Bucket=BUCKET)
        self._uploaded: set[Path] = set()

    def address(self, root: Path) -> str:
        for path in () if root in self._uploaded else root.rglob("*"):
            if path.is_file():
                self.s3.put_object(Bucket=BUCKET, Key=str(path.relative_to(root.parent)), Body=path.read_bytes())
        self._uploaded.add(root)
        return f"s3://{BUCKET}/{root.name}"

    def start(self, path: object, samples: int, environment: dict | None = None, **keys: object) -> subprocess.Popen:
        own = {"AWS_ENDPOINT_URL": self.proxy.endpoint, "COTRAIN_CACHE": str(self.scratch / "index")}
        own |= {"COTRAIN_BLOCK_CACHE": str(self.scratch / "blocks")} | (environment or {})
        arguments = json.dumps({"path": str(path), "tokenizer": self.given.tokenizer, "samples": samples} | keys)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, __file__, "--loop", arguments]
        return subprocess.Popen(command, env=os.environ | own, text=True, **pipes)

    def make_cold(self) -> None:
        shutil.rmtree(self.scratch / "blocks", ignore_errors=True)
        self.proxy.reset()

    def speed(self, root: Path) -> None:
        address = self.address(root)
        self.make_cold()
        indexing = result(self.start(address, 1))
        self.make_cold()
        seen = result(self.start(address, self.given.samples, step_s=1 / SAMPLES_A_SECOND))
        local = result(self.start(root, self.given.samples // 4, step_s=1 / SAMPLES_A_SECOND))
        served = self.proxy.served
        fetched, needed = sum(one.size for one in served), needed_bytes(root, seen["windows"])
        samples = self.given.samples
        print(
            f"{root.name}, {folder_bytes(root) / 1e6:,.0f} MB:\n"
            f"  waiting after the first {FIRST_BATCHES} batches: {waiting(seen)}\n"
            f"  the same from disk: {waiting(local)}\n"
            f"  fetched {fetched / 1e6:.1f} MB with set-up, for {needed / 1e6:.1f} needed: {fetched / needed:.2f}\n"
            f"  a sample: {len(served) / samples:.2f} requests, {fetched / samples / 1e3:.0f} kB\n"
            f"  first batch: {seen['first_s']:.1f} s, {seen['with_imports_s']:.1f} s with Python's imports; "
            f"{indexing['first_s']:.1f} s with no index"
        )

    def faults(self, root: Path) -> None:
        samples, address = self.given.samples // 4, self.address(root)
        expected = result(self.start(root, samples))["digest"]
        self.make_cold()
        self.proxy.fault_share = FAULT_SHARE
        run = self.start(address, samples, pause=True)
        run.stdout.readline()
        print(file=run.stdin, flush=True)
        before = len(self.proxy.served)
        while len(self.proxy.served) < before + 20 and run.poll() is None:
            time.sleep(0.01)
        if self.server:
            self.server.stop()
            time.sleep(AWAY_S)
            self.server.start()
        else:
            self.proxy.go_away(AWAY_S)
        seen = result(run, answer="")
        print(
            f"{root.name}, with {len(self.proxy.faults)} requests spoilt and the server away for {AWAY_S} s: "
            f"{'identical to' if seen['digest'] == expected else 'DIFFERENT FROM'} the stream from disk, "
            f"{seen['skips']} samples replaced, the longest wait {max(seen['waits']):.0f} s"
        )

    def messages(self, root: Path) -> None:
        address = self.address(root)
        print("a wrong secret:", last_words(self.start(address, 1, {"AWS_SECRET_ACCESS_KEY": "wrong"})))
        self.make_cold()
        run = self.start(address, self.given.samples, pause=True)
        run.stdout.readline()
        video = min(root.rglob("*.mp4"))
        self.s3.put_object(Bucket=BUCKET, Key=str(video.relative_to(root.parent)), Body=video.read_bytes()[::-1])
        self._uploaded.discard(root)
        print("a replaced video:", last_words(run))

    def ranks(self, root: Path) -> None:
        address, small = self.address(root), {"COTRAIN_BLOCK_CACHE_GB": str(SMALL_CACHE_GB)}
        result(self.start(address, 0))
        for world_size in (1, 4):
            self.make_cold()
            keys = {"world_size": world_size, "pause": True, "num_workers": 1}
            runs = [self.start(address, self.given.samples // 8, small, rank=at, **keys) for at in range(world_size)]
            for run in runs:
                run.stdout.readline()
            set_up, largest = len(self.proxy.served), 0
            for run in runs:
                print(file=run.stdin, flush=True)
            while any(run.poll() is None for run in runs):
                largest = max(largest, folder_bytes(self.scratch / "blocks"))
                time.sleep(0.1)
            skips = sum(result(run, answer="")["skips"] for run in runs)
            fetched = sum(one.size for one in self.proxy.served)
            print(
                f"{world_size} rank(s): {set_up} requests in set-up; {fetched / 1e6:.0f} MB went through a cache of "
                f"at most {largest / 1e6:.1f} MB (limit {SMALL_CACHE_GB * 1e3:g}); {skips} samples replaced"
            )


def result(run: subprocess.Popen, answer: str = "\n") -> dict:
    output, errors = run.communicate(answer)
    if run.returncode:
        sys.exit(errors[-3000:])
    return json.loads(output)


def waiting(seen: dict) -> str:
    waits = np.array(seen["waits"][FIRST_BATCHES:])
    share, cpu_s = waits.mean() / (waits.mean() + 1 / SAMPLES_A_SECOND), np.diff(seen["cpu_s"][FIRST_BATCHES:]).mean()
    return f"{share:.2%} (at most {waits.max():.3f} s; {1000 * cpu_s:.1f} ms of CPU a sample in the training process)"


def last_words(run: subprocess.Popen) -> str:
    errors = run.communicate("\n")[1]
    return errors.splitlines()[-1] if run.returncode else "NO ERROR"


def folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def needed_bytes(root: Path, windows: list[list[int]]) -> float:
    """Each packet from a window's keyframe to its last frame, and its rows' share of the tables. Each counts once."""
    from workloads import CAMERAS, FPS

    from cotrain.formats.detect import open_dataset

    reader, rows = open_dataset(str(root)).reader(), set()
    packets_in: dict[str, set[int]] = defaultdict(set)
    for episode, first, last in windows:
        rows.update((episode, row) for row in range(first, last + 1))
        for video in (reader.format.footage(episode, camera) for camera in CAMERAS):
            frames, keyframes, _ = packets_of(str(video.file))
            offset = round(video.segment.start_s * FPS) if video.segment else 0
            start = keyframes[frames[keyframes] <= offset + first][-1]
            packets_in[str(video.file)].update(range(start, np.flatnonzero(frames <= offset + last)[-1] + 1))
    row_bytes = sum(path.stat().st_size for path in root.glob("data/*/*")) / reader.index.lengths.sum()
    return len(rows) * row_bytes + sum(packets_of(path)[2][list(used)].sum() for path, used in packets_in.items())


@cache
def packets_of(path: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In stored order: each packet's frame number, the keyframes' places, and each packet's size."""
    with av.open(path) as container:
        found = np.array([(one.pts, one.is_keyframe, one.size) for one in container.demux(video=0) if one.size])
    return found[:, 0].argsort().argsort(), np.flatnonzero(found[:, 1]), found[:, 2]


def main() -> None:
    from workloads import build, build_many_files

    arguments = parser(__doc__)
    arguments.add_argument("--endpoint", help="such as http://127.0.0.1:8333")
    arguments.add_argument("--samples", type=int, default=120 * SAMPLES_A_SECOND)
    arguments.add_argument("--episodes", type=int, default=200, help="of the dataset with a file for each episode")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    given = arguments.parse_args()
    files = build_many_files(given.episodes, given.footage, given.folder)
    hours = build("av1_hour", given.footage, given.folder)
    keys = [os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]] if given.endpoint else [KEY, SECRET]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(zip(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), keys, strict=True))
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=given.folder)))
        server = None if given.endpoint else Seaweed(scratch / "seaweed")
        if server:
            stack.callback(server.stop)
        bench = Bench(given, scratch, server.endpoint if server else given.endpoint, server)
        for part, roots in zip(PARTS, ([files, hours], [files, hours], [hours], [files]), strict=True):
            for root in roots if part in given.parts else ():
                getattr(bench, part)(root)
                sys.stdout.flush()


if __name__ == "__main__":
    loop(**json.loads(sys.argv[2])) if sys.argv[1:2] == ["--loop"] else main()
