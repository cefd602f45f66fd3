"""Set up and train on two ranks, again and again, while the storage fails on one of them.

Usage: outages_on_ranks.py RECIPE.json RANK ERRNO_NAME... Results go beside the file, as outages-RANK.json.
"""

import errno
import json
import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from cotrain import CotrainStream
from cotrain.cache import digest
from cotrain.statistics import compute as measuring
from tests.reading.failing import failing, now_and_then

path, rank = Path(sys.argv[1]), int(sys.argv[2])
recipe = json.loads(path.read_text())


def run(failed):
    """What the run gave, and how many calls failed in each of its stages."""
    counts, summarize = {"statistics": 0}, measuring.summarize

    def counted(*arguments):
        before, result = len(failed), summarize(*arguments)
        counts["statistics"] += len(failed) - before
        return result

    with patch.object(measuring, "summarize", counted):
        stream = CotrainStream(recipe)
    counts["set-up"] = len(failed) - counts["statistics"]
    batch = digest(*(values.numpy() for _, values in sorted(next(stream).items())))
    counts["training"] = len(failed) - sum(counts.values())
    return {"batch": batch, "state": digest(stream.state_dict()), "skips": stream.metrics.skips}, counts


logging.disable(logging.WARNING)
dist.init_process_group("gloo", init_method=path.with_name("group").as_uri(), rank=rank, world_size=2)
report = {"healthy": run([])[0], "runs": {}, "failures": {}}
for name in sys.argv[3:]:
    # The ranks take turns. A failing one starts with an empty cache, and in its next turn sets up from what it left.
    for turn in range(2):
        if turn == rank:
            os.environ["COTRAIN_CACHE"] = str(path.with_name(f"cache-{name}-{rank}"))
        storage = failing(recipe["datasets"][0]["path"], getattr(errno, name), now_and_then(name))
        with storage if turn == rank else nullcontext([]) as failed:
            report["runs"][f"{name} on rank {turn}"], counts = run(failed)
        if turn == rank:
            report["failures"][name] = counts
report["runs"]["afterwards"] = run([])[0]
path.with_name(f"outages-{rank}.json").write_text(json.dumps(report))
dist.destroy_process_group()
