"""What an independent window costs, beside the decoding and the kernel that no loader can avoid.

python scripts/benchmarks/decoding.py path/to/droid_mini
python scripts/benchmarks/decoding.py path/to/droid_mini --workloads h264 av1 av1_hour

Bare decoding is plain PyAV: open, seek, decode up to the window's last frame, and keep nothing. The last column
leaves its opening out too.
cotrain's figure is the whole sample: its table, opening and decoding its videos, and the kernel.
Target: at most 1.15 times bare decoding plus the kernel. All times are CPU time.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from cotrain.loader.requests import memory_shape
from cotrain.render.renderer import read_shot
from cotrain.samples.describing import describe
from cotrain.samples.reading import WindowReader
from running import parser, spread
from workloads import FPS, WORKLOADS, build

from cotrain.media.video import Video
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import load_mixture
from cotrain.render.canvas import paint_canvas

WINDOWS = 16


@contextmanager
def timed(spent: Counter[str], name: str) -> Iterator[None]:
    began = time.process_time_ns()
    yield
    spent[name] += time.process_time_ns() - began


def decode_barely(video: Video, rows: np.ndarray, spent: Counter[str]) -> None:
    with timed(spent, "bare with opening"), av.open(str(video.file)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        times_s = (video.segment.start_s if video.segment else 0) + rows[[0, -1]] / FPS
        first, last = (round(seconds / stream.time_base) for seconds in times_s)
        with timed(spent, "bare"):
            container.seek(first, stream=stream)
            next(frame for frame in container.decode(stream) if frame.pts >= last)


def measure(mixture: BoundMixture, canvas: np.ndarray, positions: range) -> dict[str, float]:
    """Milliseconds a window. The two take turns on each window, so a busy machine slows both alike."""
    plan, spent = mixture.plan("visits", lanes=1), Counter[str]()
    for position in positions:
        pick, rng = plan.pick(position), plan.sample_generator(position)
        with timed(spent, "reading"):
            reader = WindowReader(mixture.datasets[0], pick.episode)
            shot = describe(mixture, 0, reader, pick.starts[0], position=position, rng=rng).shot
            clips, *_ = read_shot(shot, None)
        with timed(spent, "kernel"):
            paint_canvas(shot.scene, clips, canvas)
        with timed(spent, "reading"):
            del clips
        for track in filter(None, shot.tracks):
            decode_barely(track.footage, shot.rows, spent)
    return {name: nanoseconds / 1e6 / len(positions) for name, nanoseconds in spent.items()}


def report(root: Path, title: str, tokenizer: str, repeats: int) -> None:
    dataset = {"path": root, "embodiment": "oxe_droid"}
    recipe = load_mixture({"datasets": [dataset], "tokenizer": tokenizer, "sampling": {"windows_per_visit": 1}})
    mixture, canvas = BoundMixture.open(recipe), np.empty(memory_shape(recipe, 1)[1:], np.uint8)
    measure(mixture, canvas, range(1))  # loads the compiled code
    rounds = [measure(mixture, canvas, range(1 + at * WINDOWS, 1 + (at + 1) * WINDOWS)) for at in range(repeats)]
    floors = [one["bare with opening"] + one["kernel"] for one in rounds]
    costs = [one["reading"] + one["kernel"] for one in rounds]
    ratios = [
        spread([cost / (one[bare] + one["kernel"]) for cost, one in zip(costs, rounds, strict=True)], 2)
        for bare in ("bare with opening", "bare")
    ]
    print("|", " | ".join([title, spread(floors), spread(costs), *ratios]), "|", flush=True)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["h264", "av1"])
    options = arguments.parse_args()
    print("| Video | Bare decoding and the kernel, ms | cotrain, ms | Ratio | Ratio to a file already open |")
    print("|---" * 5 + "|")
    for name in options.workloads:
        root = build(name, options.footage, options.folder)
        report(root, WORKLOADS[name].title, options.tokenizer, options.repeats)


if __name__ == "__main__":
    main()
