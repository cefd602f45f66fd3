"""Set-up on a large folder of clips: how often a video is opened, and how the time grows with the number of clips.

Every clip is a link to one video of the footage, and has a caption of its own. Each set-up runs in a fresh process,
and is timed from after the imports and the tokenizer. Every set-up, warm or not, also decodes a frame of one video.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from running import last_json, parser, spread

PER_FOLDER = 1000


def caption(number: int) -> str:
    return f"A person puts object number {number} in the sink, and then wipes the counter."


def link_videos(root: Path, video: Path, count: int) -> list[str]:
    names = [f"videos/{number // PER_FOLDER:03d}/{number:06d}.mp4" for number in range(count)]
    for number, name in enumerate(names):
        if number % PER_FOLDER:
            os.link(root / names[number - 1], root / name)
        else:
            (root / name).parent.mkdir(parents=True)
            shutil.copyfile(video, root / name)
    return names


def write_list(root: Path, video: Path, count: int) -> None:
    rows = (f'{name},"{caption(number)}"\n' for number, name in enumerate(link_videos(root, video, count)))
    (root / "metadata.csv").write_text("video,caption\n" + "".join(rows))


def write_sidecars(root: Path, video: Path, count: int) -> None:
    for number, name in enumerate(link_videos(root, video, count)):
        (root / name).with_suffix(".txt").write_text(caption(number))


def write_tars(root: Path, video: Path, count: int) -> None:
    root.mkdir(parents=True)
    for first in range(0, count, PER_FOLDER):
        with tarfile.open(root / f"shard-{first // PER_FOLDER:06d}.tar", "w") as tar:
            tar.add(video.resolve(), f"{first:06d}.mp4")
            for number in range(first, min(first + PER_FOLDER, count)):
                link, text = tarfile.TarInfo(f"{number:06d}.mp4"), tarfile.TarInfo(f"{number:06d}.txt")
                link.type, link.linkname, text.size = tarfile.LNKTYPE, f"{first:06d}.mp4", len(caption(number))
                if number > first:
                    tar.addfile(link)
                tar.addfile(text, io.BytesIO(caption(number).encode()))


LAYOUTS = {"list": write_list, "sidecars": write_sidecars, "tars": write_tars}


def build(layout: str, count: int, footage: Path, folder: Path) -> Path:
    root = folder / f"clips_{layout}_{count}"
    if not (done := root.with_suffix(".done")).exists():
        shutil.rmtree(root, ignore_errors=True)
        LAYOUTS[layout](root, min(footage.glob("videos/*/*/*.mp4")), count)
        done.touch()
    return root


def measure_set_up(root: str, tokenizer: str) -> dict:
    import av

    from cotrain import CotrainDataModule
    from cotrain.text.tokenizer import load_tokenizer

    opened: Counter[str] = Counter()
    open_container = av.open

    def counting(content, *arguments, **keywords):
        opened[str(content._file)] += 1
        return open_container(content, *arguments, **keywords)

    av.open = counting
    load_tokenizer(tokenizer)
    began, cpu_began = time.perf_counter(), time.process_time()
    CotrainDataModule(root, tokenizer=tokenizer).setup("fit")
    seconds, cpu_s = time.perf_counter() - began, time.process_time() - cpu_began
    return {"seconds": seconds, "cpu_s": cpu_s, "videos": len(opened), "again": opened.total() - len(opened)}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments.add_argument("--clips", type=int, default=100_000, help="a tenth as many are measured too")
    given = arguments.parse_args()
    print("| Layout | Clips | First set-up, s (CPU) | Videos opened; again | Warm, s (CPU) | Opened when warm |")
    print("|---|---|---|---|---|---|")
    for layout in given.only:
        for count in (given.clips // 10, given.clips):
            root = build(layout, count, given.footage, given.folder)
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "--child", root, given.tokenizer]
                first, *warm = (
                    last_json(command, os.environ | {"COTRAIN_CACHE": cache}) for _ in range(1 + given.repeats)
                )
            cells = [
                f"{first['seconds']:.1f} ({first['cpu_s']:.1f})",
                f"{first['videos']:,}; {first['again']}",
                f"{spread([run['seconds'] for run in warm], 2)} ({median(run['cpu_s'] for run in warm):.2f})",
                str(max(run["videos"] for run in warm)),
            ]
            print(f"| {layout} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure_set_up(*sys.argv[2:])))
    else:
        main()
