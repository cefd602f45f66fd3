"""Set up alone and on four ranks, of which the last is on another machine: it has caches of its own.

Usage: set_up_on_ranks.py RECIPES.json, which has a recipe for each trial. Results go beside it, as set-up-RANK.json.
Rank 0 asks the hub for /begin/TRIAL and /end/TRIAL round each set-up, so that its log can be cut up.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import torch.distributed as dist
import torch.multiprocessing
from huggingface_hub import constants

from cotrain import CotrainError, CotrainStream
from cotrain.cache import digest
from cotrain.formats import reader as portions
from cotrain.formats.lerobot.format import LeRobot
from tests.fetching import wait_for_fetching

path = Path(sys.argv[1])
recipes = json.loads(path.read_text())
portions._FEWEST_EPISODES = 2
tables_read, read_tables = [], LeRobot.tables


def counted(self, episodes, *arguments):
    tables_read.extend(episodes.tolist())
    return read_tables(self, episodes, *arguments)


LeRobot.tables = counted


def mark(rank, name):
    if dist.is_initialized():
        dist.barrier()
    if rank == 0:
        with suppress(HTTPError):
            urlopen(f"{constants.ENDPOINT}/{name}")
    if dist.is_initialized():
        dist.barrier()


def trial(name, rank, world_size):
    machine = path.with_name(f"{name} on {world_size}, machine {rank // 3}")
    os.environ["COTRAIN_CACHE"], constants.HF_HUB_CACHE = str(machine / "cotrain"), str(machine / "hub")
    tables_read.clear()
    mark(rank, f"begin/{name}/{world_size}")
    try:
        stream = CotrainStream(
            recipes[name], global_batch_size=4, **({"datasets": ["absent"]} if name == "odd" and rank == 3 else {})
        )
    except CotrainError as error:
        return str(error)
    finally:
        mark(rank, f"end/{name}/{world_size}")
    tables, batch = len(tables_read), next(stream)
    wait_for_fetching()  # or its requests would be counted in the next trial
    samples = [digest(*(batch[key][row].numpy() for key in sorted(batch))) for row in range(stream.batch_size)]
    return {"tables": tables, "samples": samples, "state": digest(stream.state_dict())}


def run(rank):
    report = {"alone": {name: trial(name, 0, 1) for name in recipes if rank == 0 and name != "odd"}}
    dist.init_process_group("gloo", init_method=path.with_name("group").as_uri(), rank=rank, world_size=4)
    report["together"] = {name: trial(name, rank, 4) for name in recipes}
    path.with_name(f"set-up-{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


torch.multiprocessing.start_processes(run, nprocs=4, start_method="fork")  # which spares three imports of torch
