"""What a sample from stores costs, and what it takes to open a store of a million entries.

The encoders here are stand-ins that give tensors of the real encoders' sizes.
"""

import json
import re
import shutil
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from running import in_turns, last_json, parser, spread
from workloads import build

from cotrain import CotrainStream
from cotrain.precompute import precompute_latents, precompute_text
from cotrain.precompute.run import ShardWriter
from cotrain.storage.addresses import storage_at
from cotrain.stores.store import MANIFEST, EncoderIdentity, Manifest, Store

SAMPLES, ENTRIES, ENTRIES_IN_A_SHARD = 4096, 1_000_000, 250


def _noise(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return torch.randn(len(like), *shape, generator=torch.Generator().manual_seed(int(like.ravel()[:999].sum())))


def wan_5b(device):
    return lambda images: _noise(images, 48, 9, 10, 20).bfloat16()


def wan_14b(device):
    return lambda images: _noise(images, 16, 9, 44, 80).bfloat16()


def umt5(device):
    return lambda ids, mask: ids[..., None].sin().expand(-1, -1, 4096)


def cpu_ms(recipe: dict, precomputed: dict, **overrides) -> float:
    """For one sample, over all threads."""
    with CotrainStream(recipe, precomputed=precomputed, batch_size=4, **overrides) as stream:
        for _ in islice(stream, 64):
            pass
        began = time.process_time()
        for _ in islice(stream, SAMPLES // 4):
            pass
        return (time.process_time() - began) * 1000 / SAMPLES


def build_large_store(folder: Path) -> Path:
    """In as many shards as the 14B model's latents would fill, but with a few bytes in each entry."""
    if not (folder / MANIFEST).exists():
        shutil.rmtree(folder, ignore_errors=True)
        storage = storage_at(str(folder), 0)
        keys = np.random.default_rng(0).integers(-(2**63), 2**63, ENTRIES).reshape(-1, ENTRIES_IN_A_SHARD)
        writer = ShardWriter(storage, {})
        for shard in keys.tolist():
            writer.add([(key, {"latents": torch.tensor([[key]])}) for key in shard])
            writer.flush()
        writer.close()
        manifest = Manifest(kind="latents", encoder=EncoderIdentity(name="none"), facts={})
        (folder / MANIFEST).write_text(manifest.model_dump_json())
    return folder


def measure_opening(folder: str) -> dict:
    """To the first entry, after imports."""
    Path("/proc/self/clear_refs").write_text("5")  # start the peak afresh
    began, before = time.perf_counter(), psutil.Process().memory_info().rss
    store = Store.open(folder, "latents", 0)
    key = int(store.index.keys[ENTRIES // 2])
    assert len(store.index.keys) == ENTRIES and store.read(key)["latents"].item() == key
    seconds, peak_kib = time.perf_counter() - began, re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "mib": (int(peak_kib[1]) * 1024 - before) / 2**20}


def main() -> None:
    given = parser(__doc__).parse_args()
    entry = {"path": str(build("h264", given.footage, given.folder)), "embodiment": "oxe_droid"}
    recipe, stores = {"datasets": [entry], "tokenizer": given.tokenizer}, given.folder / "stores"
    precompute_text(recipe, "precomputed:umt5", stores / "text")
    for name in ("wan_5b", "wan_14b"):
        precompute_latents(recipe, f"precomputed:{name}", stores / name)
    contenders = {
        "the 5B model's latents": {"latents": stores / "wan_5b"},
        "the 14B model's latents": {"latents": stores / "wan_14b"},
        "the 5B model's latents and UMT5's embeddings": {"latents": stores / "wan_5b", "text": stores / "text"},
    }
    trials = {name: partial(cpu_ms, recipe, one) for name, one in contenders.items()}
    runs = in_turns(trials, given.repeats)
    for name, values in runs.items():
        print(f"CPU ms for a sample with {name}: {spread(values, 2)}", flush=True)
    large = build_large_store(stores / "large")
    opened = [last_json([sys.executable, __file__, "--child", large]) for _ in range(given.repeats)]
    seconds, mib = ([run[key] for run in opened] for key in ("seconds", "mib"))
    print(f"Opening {ENTRIES:,} entries: {spread(seconds, 2)} s and {spread(mib)} MiB")


if __name__ == "__main__":
    print(json.dumps(measure_opening(sys.argv[2]))) if sys.argv[1:2] == ["--child"] else main()
