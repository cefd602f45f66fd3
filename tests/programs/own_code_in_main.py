"""A step, a transform and a format that a script defines, with no `__main__` guard, run in its workers.

Usage: own_code_in_main.py RECIPE_JSON. It prints the samples, with and without workers, and who made them.
"""

import json
import os
import sys
import threading
from itertools import islice

from cotrain import CotrainStream, register_transform
from cotrain.formats import register_format
from cotrain.steps import PartStep, register_step
from tests.stream.recording import digests
from tests.takes_format import Takes

GAIN = 3.0


@register_step("amplify")
class Amplify(PartStep):
    def encode(self, values):
        return GAIN * values

    def decode(self, values):
        return values / GAIN


@register_transform("signed")
class Signed:
    def __init__(self):
        self.lock = threading.Lock()  # which cannot be pickled

    def __call__(self, sample, rng):
        with self.lock:
            return sample | {"images": 255 - sample["images"], "maker": os.getpid()}


@register_format("own takes")
class OwnTakes(Takes):
    marker = "no such file"


report = {}
for workers in (0, 1):
    with CotrainStream(json.loads(sys.argv[1]), num_workers=workers) as stream:
        batches = list(islice(stream, 3))
    is_own = [maker == os.getpid() for batch in batches for maker in batch.pop("maker").tolist()]
    report[workers] = {"samples": [sample for batch in batches for sample in digests(batch)], "made here": is_own}
print(json.dumps(report))
