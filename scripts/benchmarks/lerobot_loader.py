"""The CPU of a FastWAM sample from AV1 at 480×640, against LeRobot's own loader. Run it in LeRobot's environment.

Both crop, resize and jitter three views of nine frames alike, with no frame cache and no workers.
"""

import time
from functools import partial

import numpy as np
import torch
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.policies.factory import make_policy_config
from running import in_turns, parser, spread
from torchvision.transforms import v2
from workloads import build

from cotrain.integrations.lerobot import PolicyBatches

SAMPLES = 20


def cpu_ms(sample) -> float:
    began = time.process_time()
    for _ in range(SAMPLES):
        sample()
    return 1000 * (time.process_time() - began) / SAMPLES


def theirs(dataset: LeRobotDataset, size: tuple[int, int]) -> torch.Tensor:
    item = dataset[int(rng.integers(len(dataset)))]
    views = torch.stack([item[key] for key in dataset.meta.video_keys])
    crop = v2.RandomCrop([int(side * 0.95) for side in views.shape[-2:]])
    return v2.Compose([crop, v2.Resize(size, antialias=True), v2.ColorJitter(0.3, 0.4, 0.5, 0.08)])(views)


given, rng = parser(__doc__).parse_args(), np.random.default_rng(0)
torch.set_num_threads(1)
root, config = build("av1_vga", given.footage, given.folder), make_policy_config("fastwam", action_dim=8, device="cpu")
offsets = resolve_delta_timestamps(config, LeRobotDatasetMetadata("local/workload", root=root))
own = LeRobotDataset("local/workload", root, delta_timestamps=offsets, tolerance_s=0.01, return_uint8=True)
for height, width in ((480, 640), (240, 320), (224, 224)):
    recipe = {"datasets": [{"path": root, "embodiment": "oxe_droid"}], "video": {"height": height, "width": width}}
    batches = PolicyBatches(recipe, config, num_workers=0, frame_cache_mb=0)
    samplers = {"LeRobot": partial(theirs, own, (height, width)), "cotrain": partial(next, batches)}
    for sampler in samplers.values():
        sampler()
    times = in_turns({name: partial(cpu_ms, sampler) for name, sampler in samplers.items()}, given.repeats)
    print(f"Views of {height}×{width}:", *(f"{name} {spread(ms)} ms;" for name, ms in times.items()))
