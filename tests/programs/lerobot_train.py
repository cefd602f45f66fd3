"""Runs the LeRobot integration as a module. It records each rank's batches, and is killed at KILL_AT."""

import hashlib
import json
import os
import runpy
import signal
from pathlib import Path

from cotrain.integrations.lerobot import PolicyBatches

following = PolicyBatches.__next__


def recorded(self):
    if str(self.stream.position) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    batch = following(self)
    with Path(os.environ["RECORD"]).open("a") as file:
        for row, position in enumerate(batch["position"].tolist()):
            content = b"".join(value[row].numpy().tobytes() for key, value in batch.items() if key != "task")
            file.write(
                json.dumps([position, batch["dataset_index"][row].item(), hashlib.md5(content).hexdigest()]) + "\n"
            )
    return batch


PolicyBatches.__next__ = recorded
runpy.run_module("cotrain.integrations.lerobot", run_name="__main__")
