"""How cotrain scales: with workers, with run length, with episode and file length, and with the number of episodes."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
from running import bench, in_turns, last_json, parser, spread
from workloads import build, build_many_episodes, build_many_files

PARTS = ("workers", "first", "context", "lengths", "flat", "numbers", "episodes")


def data_module(root: str, tokenizer: str, **overrides):
    from cotrain import CotrainDataModule

    entry = {"path": root, "embodiment": "oxe_droid"}
    return lambda: CotrainDataModule(
        datasets=[entry], tokenizer=tokenizer, batch_size=4, batches_per_epoch=10**6, **overrides
    )


def worker_speeds(given: argparse.Namespace, workload: str, samples: int) -> object:
    from workers import two_against_one

    from cotrain.recipe.loading import load_mixture

    entry = {"path": build(workload, given.footage, given.folder), "embodiment": "oxe_droid"}
    keys = {"datasets": [entry], "tokenizer": given.tokenizer, "batch_size": 4}
    return two_against_one(load_mixture(keys, {"frame_cache_mb": 0}), samples, samples // 8)


def measure_first_batch(root: str, tokenizer: str) -> dict:
    make, began = data_module(root, tokenizer), time.perf_counter()
    next(iter(make().train_dataloader()))
    return {"seconds": time.perf_counter() - began}


def measure_run(root: str, tokenizer: str) -> list:
    """Peak MiB and open files in each 1,000 of 5,000 samples, over all processes, with shared pages counted once.

    The data is over fifty times as large as the frame cache.
    """

    def reading() -> tuple[int, int]:
        processes = [psutil.Process(), *psutil.Process().children()]
        return sum(one.memory_full_info().pss for one in processes) >> 20, sum(one.num_fds() for one in processes)

    batches = iter(data_module(root, tokenizer, frame_cache_mb=256)().train_dataloader())
    readings = ([reading() for _ in islice(batches, 9, 250, 10)] for _ in range(5))
    return [[max(column) for column in zip(*thousand, strict=True)] for thousand in readings]


def numbers_ms(root: Path, tokenizer: str, row_group_size: int) -> float:
    """CPU time for all of a window but its pictures, after a first set-up, in a copy whose table has such groups."""
    import pyarrow.parquet as pq

    from cotrain.samples.window import draft_sample

    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        copy = shutil.copytree(root, Path(folder, "copy"), ignore=shutil.ignore_patterns("videos"))
        (copy / "videos").symlink_to(root / "videos")
        for table in copy.glob("data/*/*.parquet"):
            pq.write_table(pq.read_table(table), table, row_group_size=row_group_size)
        mixture = data_module(str(copy), tokenizer)().stream.mixture
        sampler, began = mixture.sampler(), time.process_time()
        for position in range(1000):
            draft_sample(mixture, sampler[position], is_stored=False)
        return time.process_time() - began


def measure_set_up(root: str, tokenizer: str) -> dict:
    """After imports. The tokenizer's memory is given apart, as it does not depend on the dataset."""
    import resource

    from cotrain.text.tokenizer import load_tokenizer

    pinned = {"statistics": {"file": file}} if (file := Path(root, "statistics.json")).exists() else {}
    # One-second episodes hold no whole block of 24 steps.
    make, process = data_module(root, tokenizer, window={"block_steps": 12}, **pinned), psutil.Process()
    began, imported = time.perf_counter(), process.memory_info().rss
    load_tokenizer(tokenizer)
    with_tokenizer = process.memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # start the peak afresh
    make().setup("fit")
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return {
        "seconds": seconds,
        "mib": (peak - with_tokenizer) / 2**20,
        "tokenizer_mib": (with_tokenizer - imported) / 2**20,
    }


def in_a_fresh_process(function, root: Path, tokenizer: str):
    return last_json([sys.executable, __file__, "--child", function.__name__, root, tokenizer])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    given = arguments.parse_args()

    def runs(*settings: str) -> list[list[dict]]:
        """Each setting is a workload, and overrides after it."""
        contenders = {}
        for setting in settings:
            workload, *overrides = setting.split()
            root = build(workload, given.footage, given.folder)
            contenders[setting] = partial(bench, root, given.tokenizer, "frame_cache_mb=0", *overrides)
        return list(in_turns(contenders, given.repeats).values())

    for workload, samples in (("h264", 1024), ("av1_vga", 512)) if "workers" in given.parts else ():
        print(f"Two workers against one, uncached, on {workload}: {worker_speeds(given, workload, samples)}")
    if "first" in given.parts:
        root = build("h264", given.footage, given.folder)
        _, *warm = (in_a_fresh_process(measure_first_batch, root, given.tokenizer) for _ in range(1 + given.repeats))
        print(f"First batch after imports, seconds: {spread([run['seconds'] for run in warm], 2)}", flush=True)
    if "context" in given.parts:
        plain, more = runs("h264", "h264 window.history=[-6,-3] window.goal=last")
        without, with_them = (median(run["cpu_ms_per_sample"] for run in group) for group in (plain, more))
        print(
            f"Two history frames and a goal: CPU {without:.1f} -> {with_them:.1f} ms ({with_them / without - 1:+.0%})"
        )
    if "lengths" in given.parts:
        pairs = {
            "Episodes ten times as long": runs("h264_short", "h264_long"),
            "The last episodes of hour-long files": runs("av1", "av1_hour datasets.0.episodes=['168:204']"),
        }
        for title, pair in pairs.items():
            for key in ("cpu_ms_per_sample", "peak_memory_mb"):
                usual, long = (median(run[key] for run in group) for group in pair)
                print(f"{title}: {key} {usual:.1f} -> {long:.1f} ({long / usual - 1:+.0%})", flush=True)
    if "flat" in given.parts:
        readings = in_a_fresh_process(measure_run, build("av1_hour", given.footage, given.folder), given.tokenizer)
        print(f"Peak [MiB, open files] in each 1,000 of 5,000 samples: {readings}", flush=True)
    for rows in (100, 1000, 10**6) if "numbers" in given.parts else ():
        ms = numbers_ms(build("av1_hour", given.footage, given.folder), given.tokenizer, rows)
        print(f"A window's numbers, steps and prompt, with row groups of {rows:,}: {ms:.2f} ms", flush=True)
    sizes = [
        ("v2.0", build_many_files, 100_000),
        ("v3.0", build_many_episodes, 100_000),
        ("v3.0", build_many_episodes, 1_000_000),
    ]
    for version, builder, count in sizes if "episodes" in given.parts else []:
        root = builder(count, given.footage, given.folder)
        if builder is build_many_episodes:  # a million episodes take long to measure
            options = ["--embodiment", "oxe_droid", "--json", "-o", root / "statistics.json"]
            last_json([sys.executable, "-m", "cotrain", "stats", given.footage, *options])
        first, *warm = (in_a_fresh_process(measure_set_up, root, given.tokenizer) for _ in range(1 + given.repeats))
        print(
            f"Set-up with {count:,} episodes in {version}: {spread([run['seconds'] for run in warm], 1)} s "
            f"and {spread([run['mib'] for run in warm])} MiB, "
            f"besides {first['tokenizer_mib']:.0f} MiB of tokenizer",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
