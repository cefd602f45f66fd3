"""How cotrain scales: with workers, with run length, with episode and file length, and with the number of episodes."""

import argparse
import json
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
from running import bench, in_turns, last_json, parser, spread
from workloads import build, build_many_episodes, build_many_files

PARTS = ("workers", "first", "context", "lengths", "flat", "episodes")


def data_module(root: str, tokenizer: str, **overrides):
    from cotrain import CotrainDataModule

    entry = {"path": root, "embodiment": "oxe_droid"}
    return lambda: CotrainDataModule(
        datasets=[entry], tokenizer=tokenizer, batch_size=4, batches_per_epoch=10**6, **overrides
    )


def worker_speeds(given: argparse.Namespace, windows: int, samples: int) -> object:
    from workers import two_against_one

    from cotrain.recipe.loading import load_mixture

    entry = {"path": build("h264", given.footage, given.folder), "embodiment": "oxe_droid"}
    keys = {"datasets": [entry], "tokenizer": given.tokenizer, "batch_size": 4}
    return two_against_one(load_mixture(keys, {"sampling": {"windows_per_visit": windows}}), samples, samples // 8)


def measure_first_batch(root: str, tokenizer: str) -> dict:
    make, began = data_module(root, tokenizer), time.perf_counter()
    next(iter(make().train_dataloader()))
    return {"seconds": time.perf_counter() - began}


def measure_run(root: str, tokenizer: str) -> list:
    """Peak MiB and open files in each 1,000 of 5,000 samples, over all processes, with shared pages counted once."""

    def reading() -> tuple[int, int]:
        processes = [psutil.Process(), *psutil.Process().children()]
        return sum(one.memory_full_info().pss for one in processes) >> 20, sum(one.num_fds() for one in processes)

    batches = iter(data_module(root, tokenizer)().train_dataloader())
    readings = ([reading() for _ in islice(batches, 9, 250, 10)] for _ in range(5))
    return [[max(column) for column in zip(*thousand, strict=True)] for thousand in readings]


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
            contenders[setting] = partial(bench, root, given.tokenizer, *overrides)
        return list(in_turns(contenders, given.repeats).values())

    for windows, samples in ((16, 1024), (1, 256)) if "workers" in given.parts else ():
        print(f"Two workers against one, at {windows} window(s) a visit: {worker_speeds(given, windows, samples)}")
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
        readings = in_a_fresh_process(measure_run, build("h264", given.footage, given.folder), given.tokenizer)
        print(f"Peak [MiB, open files] in each 1,000 of 5,000 samples: {readings}", flush=True)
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
