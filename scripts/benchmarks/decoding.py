"""What an uncached window costs, beside the decoding and the kernel that no loader can avoid.

python scripts/benchmarks/decoding.py path/to/droid_mini
python scripts/benchmarks/decoding.py path/to/droid_mini --workloads h264 av1 av1_hour

Bare decoding is plain PyAV: open, seek, decode up to the window's last frame, and keep nothing. The last column
leaves its opening out too.
cotrain's figure is the whole sample: its numbers, opening and decoding its videos, and the kernel.
Target: at most 1.1 times bare decoding plus the kernel. All times are CPU time.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from running import parser, spread
from workloads import FPS, WORKLOADS, build

from cotrain.loader.sample import SampleLoader
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import load_mixture
from cotrain.render.canvas import paint_canvas
from cotrain.samples.window import draft_sample
from cotrain.video.decode import Video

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


def measure(loader: SampleLoader, positions: range) -> dict[str, float]:
    """Milliseconds a window. The two take turns on each window, so a busy machine slows both alike."""
    mixture, canvas, spent = loader.mixture, loader.new_canvases(loader.mixture.sampler()[0]).images, Counter[str]()
    sampler, dataset = mixture.sampler(), mixture.datasets[0]
    canvas.fill(0)  # a batch's memory is used again, and so costs no page faults
    for position in positions:
        with timed(spent, "reading"):
            index = sampler[position]
            draft = draft_sample(mixture, index, is_stored=False)
            clips, *_ = loader.read_views(index, draft.scene, draft.rows)
        with timed(spent, "kernel"):
            paint_canvas(draft.scene, clips, canvas)
        with timed(spent, "reading"):
            del clips
        for camera in dataset.robot.cameras:
            decode_barely(dataset.reader.track(index.episode, camera).footage, draft.rows, spent)
    return {name: nanoseconds / 1e6 / len(positions) for name, nanoseconds in spent.items()}


def report(root: Path, title: str, tokenizer: str, repeats: int) -> None:
    recipe = load_mixture({"datasets": [{"path": root, "embodiment": "oxe_droid"}], "tokenizer": tokenizer})
    loader = SampleLoader(BoundMixture.open(recipe))
    measure(loader, range(128))  # loads the compiled code, and meets most files
    rounds = [measure(loader, range(128 + at * WINDOWS, 128 + (at + 1) * WINDOWS)) for at in range(repeats)]
    floors = [one["bare with opening"] + one["kernel"] for one in rounds]
    costs = [one["reading"] + one["kernel"] for one in rounds]
    ratios = [
        spread([cost / (one[bare] + one["kernel"]) for cost, one in zip(costs, rounds, strict=True)], 2)
        for bare in ("bare with opening", "bare")
    ]
    print(
        "|",
        " | ".join([title, spread([one["kernel"] for one in rounds], 1), spread(floors), spread(costs), *ratios]),
        "|",
        flush=True,
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["h264", "av1_vga"])
    options = arguments.parse_args()
    print("| Video | Kernel, ms | With bare decoding, ms | cotrain, ms | Ratio | Ratio to a file already open |")
    print("|---" * 6 + "|")
    for name in options.workloads:
        root = build(name, options.footage, options.folder)
        report(root, WORKLOADS[name].title, options.tokenizer, options.repeats)


if __name__ == "__main__":
    main()
