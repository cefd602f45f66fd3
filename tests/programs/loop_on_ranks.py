"""Use the data module under plain torchrun, with no Trainer.

Usage: loop_on_ranks.py RECIPE.json. Results go beside the file, as loop-RANK.json.
"""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from cotrain import CotrainDataModule, CotrainError, CotrainStream
from cotrain.loader import distributed
from cotrain.mixture import statistics as pooling
from tests.stream.recording import digests, stream_of


def error_of(action):
    try:
        action()
    except (CotrainError, MemoryError) as error:
        return repr(error)
    return None


def out_of_memory(*args):
    raise MemoryError


path, rank = Path(sys.argv[1]), os.environ.pop("RANK")
recipe = json.loads(path.read_text())
early_loader = CotrainDataModule(recipe).train_dataloader()  # as under a launcher that has not yet named the ranks
os.environ["RANK"] = rank
report = {"without a group": stream_of(CotrainDataModule(recipe), 8)}

dist.init_process_group("gloo")
report["early loader"] = error_of(lambda: next(iter(early_loader)))

data = CotrainDataModule(recipe)
if rank == "1":
    report["names"] = data.dataset_names  # opens the datasets on this rank alone
data.setup("fit")
report["first"] = stream_of(data, 3)
states = [data.state_dict()]
dist.broadcast_object_list(states, src=0)
data = CotrainDataModule(recipe, num_workers=0)
data.setup("fit")
data.load_state_dict(states[0])
report["resumed"] = stream_of(data, 5)

report["own seeds"] = error_of(CotrainDataModule(recipe, seed=int(rank)).setup)
report["own batch sizes"] = error_of(CotrainDataModule(recipe, batch_size=1 + int(rank), global_batch_size=None).setup)

plain, shard = recipe | {"num_workers": 0}, {"rank": int(rank), "world_size": 2}
report["own seeds, sharded by hand"] = error_of(lambda: next(CotrainStream(plain, seed=int(rank), **shard)))
older = states[0] | {"position": 8 * int(rank)}
report["own states"] = error_of(lambda: next(CotrainStream(plain, state=older)))
next(stream := CotrainStream(plain))
stream.set_weights({"arm": 2 + int(rank)})
report["own weights"] = error_of(lambda: next(stream))
if rank == "0":
    patience, distributed._PATIENCE_S = distributed._PATIENCE_S, 0.2
    report["alone"] = digests(next(CotrainStream(plain)))
    distributed._PATIENCE_S = patience
dist.barrier()
stream = CotrainStream(plain)
if rank == "0":  # while the other rank takes its first batch
    next(CotrainStream(plain, batch_size=1, together=False))
report["together again"] = digests(next(stream))
report["own seeds again"] = error_of(lambda: CotrainStream(plain, seed=int(rank)))

report["no statistics"] = error_of(CotrainDataModule(recipe, statistics={"file": "absent.json"}).setup)
pooling.measure = out_of_memory
report["crash"] = error_of(CotrainDataModule(recipe).setup)

path.with_name(f"loop-{rank}.json").write_text(json.dumps(report))
dist.destroy_process_group()
unfinished = iter(early_loader)  # must not keep the process from ending
next(unfinished)
