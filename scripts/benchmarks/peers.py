"""The contenders that cotrain is compared with. Runs in their own environment, and prints one line of JSON.

They make DROID's training sample: 33 frames of three views, cropped, resized, jittered and tiled, with the actions.
"""

import json
import os
import sys
import time
from pathlib import Path

import av
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

FRAME_STEPS, ACTION_STEPS, STATE_STEPS = range(0, 97, 3), range(96), range(0, 96, 24)
ROWS_DECODED_PER_SAMPLE = 10  # DreamZero decodes shards of 10,000 steps and takes 1,000 samples from each


def cpu_seconds() -> float:
    """Of all threads and children."""
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def augmented(views: torch.Tensor) -> torch.Tensor:
    """[V, T, 3, H, W] of any dtype, with one draw for all views and frames."""
    crop = v2.RandomCrop([int(side * 0.95) for side in views.shape[-2:]])
    return v2.Compose([crop, v2.Resize((176, 320), antialias=True), v2.ColorJitter(0.3, 0.4, 0.5, 0.08)])(views)


def tiled(views: torch.Tensor) -> torch.Tensor:
    """uint8 [V, T, 3, h, w] to [T, 2h, 2w, 3]."""
    left, right, wrist = views
    canvas = torch.cat([wrist.repeat_interleave(2, dim=-1), torch.cat([left, right], dim=-1)], dim=-2)
    return canvas.permute(0, 2, 3, 1).contiguous()


def drawn_views(dataset: LeRobotDataset, rng: np.random.Generator) -> torch.Tensor:
    """uint8 [V, T, 3, H, W] of a random window."""
    episode = dataset.meta.episodes[int(rng.integers(dataset.num_episodes))]
    item = dataset[int(rng.integers(episode["dataset_from_index"], episode["dataset_to_index"] - 96))]
    return torch.stack([item[key] for key in dataset.meta.video_keys])


def with_lerobot(dataset: LeRobotDataset, samples: int, rng: np.random.Generator) -> float:
    """LeRobot's own reader, through torchcodec, and torchvision on uint8."""
    began = cpu_seconds()
    for _ in range(samples):
        canvas = tiled(augmented(drawn_views(dataset, rng)))
        assert canvas.shape == (33, 352, 640, 3) and canvas.dtype == torch.uint8
    return cpu_seconds() - began


def decoding_only(dataset: LeRobotDataset, samples: int, rng: np.random.Generator) -> float:
    """The same reader, with crop, resize, jitter and tiling left to the GPU and not counted."""
    began = cpu_seconds()
    for _ in range(samples):
        views = drawn_views(dataset, rng)
        assert views.shape[:3] == (3, 33, 3) and views.dtype == torch.uint8
    return cpu_seconds() - began


def with_float32(dataset: LeRobotDataset, samples: int, rng: np.random.Generator) -> float:
    """DreamZero's steps: frames decoded ahead, then float32 throughout. Decoding is charged as its shards spread it."""
    number = int(rng.integers(dataset.num_episodes))
    episode, began, rows = dataset.meta.episodes[number], cpu_seconds(), 150
    videos = []
    for key in dataset.meta.video_keys:
        with av.open(str(dataset.root / dataset.meta.get_video_file_path(number, key))) as container:
            container.streams.video[0].codec_context.thread_count = 1
            container.seek(round(episode[f"videos/{key}/from_timestamp"] * av.time_base))
            frames = zip(range(rows), container.decode(video=0), strict=False)
            videos.append(np.stack([frame.to_ndarray(format="rgb24") for _, frame in frames]))
    decoding = (cpu_seconds() - began) / rows * ROWS_DECODED_PER_SAMPLE * samples

    began = cpu_seconds()
    for _ in range(samples):
        shown = int(rng.integers(rows - 96)) + np.array(FRAME_STEPS)
        views = torch.from_numpy(np.stack([video[shown] for video in videos])).float() / 255
        canvas = tiled((augmented(views.permute(0, 1, 4, 2, 3)) * 255).to(torch.uint8))
        assert canvas.shape == (33, 352, 640, 3)
    return decoding + cpu_seconds() - began


def main(contender: str, root: str, samples: str, seed: str) -> None:
    torch.set_num_threads(1)  # as in a DataLoader's worker
    torch.manual_seed(int(seed))
    info = json.loads((Path(root) / "meta/info.json").read_text())
    steps = {key: FRAME_STEPS for key, feature in info["features"].items() if feature["dtype"] == "video"}
    steps |= {"action": ACTION_STEPS, "observation.state": STATE_STEPS}
    dataset = LeRobotDataset(
        "local/workload",
        root,
        delta_timestamps={key: [step / info["fps"] for step in offsets] for key, offsets in steps.items()},
        tolerance_s=0.01,
        video_backend="torchcodec",
        return_uint8=True,
    )
    run = {"lerobot": with_lerobot, "float32": with_float32, "decoding only": decoding_only}[contender]
    rng = np.random.default_rng(int(seed))
    run(dataset, 1, rng)
    print(json.dumps({"cpu_ms_per_sample": 1000 * run(dataset, int(samples), rng) / int(samples)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
