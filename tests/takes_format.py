"""A format from public names alone: a video and a JSON file for each take, beside an empty `takes.txt`."""

import json

import numpy as np

from cotrain.formats import Format, Listing, Schema, Table, Video, register_format


@register_format("takes")
class Takes(Format):
    marker = "takes.txt"

    def episodes(self):
        names = self.storage.names()
        return Listing(sorted(int(name.removesuffix(".json")) for name in names if name.endswith(".json")))

    def schema(self, episodes):
        return Schema.of(fps=15, cameras=["top"], columns={"action": 1}, texts=["task"])

    def table(self, episode, columns, texts):
        take = json.loads(self.storage.file(f"{episode}.json").read_bytes())
        rows = len(take["action"])
        return Table(rows, {"action": np.array(take["action"])}, {"task": [take["task"]] * rows})

    def footage(self, episode, camera):
        return Video(self.storage.file(f"{episode}.mp4"))


def write_take(root, number, frames):
    from cotrain.testing import Encoding, write_video

    (root / "takes.txt").touch()
    (root / f"{number}.json").write_text(json.dumps({"task": "wave", "action": [[row] for row in range(len(frames))]}))
    write_video(root / f"{number}.mp4", frames, 15, Encoding())
