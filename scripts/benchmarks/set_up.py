"""Set-up from a store that is 50 ms away: its time and its requests, cold and warm, on one rank and on four.

`s3` starts SeaweedFS from a `weed` on PATH. `hub` streams from the tests' stand-in for the Hugging Face Hub.
Every run is on a new machine, as far as its caches go. The warm ones find the index in the recipe's `shared_cache`.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from running import last_json, parser

DELAY_S, BUCKET = 0.05, "cotrain-benchmark"

Store = tuple[dict, str, Callable[[], int]]  # the recipe's entry, a place for shared caches, and a count of requests


def rank(recipe: dict) -> None:
    """In each process of a job. Rank 0 prints the seconds until the stream was made, and until its first batch."""
    import torch.distributed as dist

    from cotrain import CotrainStream

    dist.init_process_group("gloo")
    dist.barrier()
    began, takes_a_batch = time.monotonic(), recipe.pop("first batch")
    with CotrainStream(recipe) as stream:
        set_up_s = time.monotonic() - began
        if takes_a_batch:
            next(stream)
        if dist.get_rank() == 0:
            print(json.dumps({"set_up_s": set_up_s, "first_s": time.monotonic() - began}), flush=True)
    dist.destroy_process_group()


def files_of(root: Path) -> dict[str, bytes]:
    read = cache(Path.read_bytes)  # nearly all are links to a few files
    return {str(path.relative_to(root)): read(path.resolve()) for path in root.rglob("*") if path.is_file()}


def on_the_hub(root: Path, scratch: Path, stack: ExitStack) -> Store:
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.reading.hub_server import REPOSITORY, Hub

    hub = stack.enter_context(Hub())
    hub.publish_files("v2.0", files_of(root))
    hub.delay_s = DELAY_S
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
        os.environ.pop(name, None)
    os.environ.update(HF_ENDPOINT=hub.address, HF_HOME=str(scratch / "hub"))
    return {"path": f"hf://{REPOSITORY}", "stream": True}, str(scratch / "shared"), lambda: hub.requests


def in_a_bucket(root: Path, scratch: Path, stack: ExitStack) -> Store:
    import boto3
    from proxy import Proxy
    from seaweed import KEY, SECRET, Seaweed

    from cotrain.parallel import map_ahead

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    stack.callback((server := Seaweed(scratch / "seaweed")).stop)
    stack.callback((proxy := Proxy(server.endpoint, DELAY_S)).close)
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_ENDPOINT_URL=proxy.endpoint)
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    (s3 := boto3.client("s3", endpoint_url=server.endpoint)).create_bucket(Bucket=BUCKET)
    list(
        map_ahead(
            lambda one: s3.put_object(Bucket=BUCKET, Key=f"data/{one[0]}", Body=one[1]), files_of(root).items(), 8
        )
    )
    return {"path": f"s3://{BUCKET}/data"}, f"s3://{BUCKET}/shared", lambda: len(proxy.served)


def main() -> None:
    from workloads import build_many_files

    stores = {"s3": in_a_bucket, "hub": on_the_hub}
    arguments = parser(__doc__)
    arguments.add_argument("--store", choices=stores, default="s3")
    arguments.add_argument("--episodes", type=int, default=1100, help="each has a table and three videos: 2 MB in s3")
    arguments.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    given = arguments.parse_args()
    root = build_many_files(given.episodes, given.footage, given.folder)
    tokenizer = str(Path(given.tokenizer).absolute()) if Path(given.tokenizer).exists() else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=given.folder)))
        if tokenizer is None:  # while the real Hub is still the endpoint
            from cotrain.text.tokenizer import load_tokenizer

            load_tokenizer(given.tokenizer).save_pretrained(tokenizer := str(scratch / "tokenizer"))
        entry, shared, requests = stores[given.store](root, scratch, stack)
        os.environ.pop("COTRAIN_BLOCK_CACHE", None)

        def run(ranks: int, *, first_batch: bool) -> tuple[dict, int]:
            recipe = {"datasets": [entry | {"embodiment": "oxe_droid"}], "tokenizer": tokenizer}
            recipe |= {"shared_cache": f"{shared}/{ranks}", "first batch": first_batch}
            launch = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", __file__, "--rank", json.dumps(recipe)]
            before = requests()
            with tempfile.TemporaryDirectory(dir=scratch) as machine:
                seen = last_json([sys.executable, *launch], os.environ | {"COTRAIN_CACHE": machine})
            return dict(seen), requests() - before

        for ranks in given.ranks:
            for name in ("cold", "warm"):
                seen, count = run(ranks, first_batch=False)
                print(f"{ranks} rank(s), {name}: set up in {seen['set_up_s']:.1f} s, {count:,} requests", flush=True)
        seen, _ = run(given.ranks[0], first_batch=True)
        print(f"{given.ranks[0]} rank(s), warm: the first batch comes after {seen['first_s']:.1f} s")


if __name__ == "__main__":
    rank(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--rank"] else main()
