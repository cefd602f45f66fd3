"""A Zarr replay buffer's samples against zarr's own reading: whether they are equal, and the CPU that each takes."""

import argparse
import time

import numpy as np
import zarr

from cotrain import CotrainStream
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.sample_format import SampleFormat
from cotrain.render.canvas import paint_canvas
from cotrain.samples.assembly import draw_scene
from cotrain.video.frames import Clip

SAMPLES = 200

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("buffer", help="Push-T's, on disk")
arguments.add_argument("--copy", help="the address of a copy, for cotrain to read")
arguments.add_argument("--tokenizer", default="google/umt5-xxl")
given = arguments.parse_args()

group = zarr.open_group(given.buffer, mode="r")
pictures, actions, states = (group[f"data/{name}"] for name in ("img", "action", "state"))
firsts = np.append(0, group["meta/episode_ends"][:])
robot = {"views": ["img"], "state": ["state"], "action": ["action"], "normalize": "none"}
video = {"height": pictures.shape[1], "width": pictures.shape[2], "crop": 1, "augment": False}
entry = {"path": given.copy or given.buffer, "fps": 10, "embodiment": robot}
stream = CotrainStream({"datasets": [entry]}, tokenizer=given.tokenizer, video=video, num_workers=0, frame_cache_mb=0)
scene, _ = draw_scene(Embodiment(**robot), SampleFormat(video=video), None)
next(stream)

ours = theirs = 0.0
for _ in range(SAMPLES):
    began = time.process_time()
    batch = next(stream)
    between = time.process_time()
    rows = firsts[batch["episode_index"].item()] + batch["frame_index"][0].numpy()
    frames = pictures.oindex[rows].astype(np.uint8)
    action, state = actions[rows[0] : rows[-1]], states[rows[0] : rows[-1]]
    paint_canvas(scene, [Clip.from_rgb(frames)], np.empty_like(frames))
    ours, theirs = ours + between - began, theirs + time.process_time() - between
    assert np.array_equal(batch["images"][0], frames)
    assert np.array_equal(batch["action"][0, : len(action), : action.shape[1]], action)
    assert np.array_equal(batch["state"][0, 0, : state.shape[1]], state[0])
print(f"Equal. CPU a sample: {1000 * ours / SAMPLES:.1f} ms, {ours / theirs:.2f} times zarr's and the kernel's")
