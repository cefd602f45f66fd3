"""Under torchrun: break a CotrainTrainer's run, resume it, and be killed. Before that, train on a CotrainDataset.

Usage: trainer_on_ranks.py RECIPE.json. Results go beside the file, as trainer-RANK.json.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from transformers import Trainer

from cotrain import CotrainDataset, CotrainTrainer
from tests.stream.hf_recording import Model, arguments, fail

path = Path(sys.argv[1])
recipe, report = json.loads(path.read_text()), {}

dataset, model = CotrainDataset(recipe, length=8), Model()
settings = arguments(path.with_name("plain"), max_steps=2, remove_unused_columns=False)
Trainer(model, settings, dataset.collator(), dataset, callbacks=[dataset.callback()]).train()
report["dataset"] = model.samples

settings = arguments(path.with_name("run"), logging_steps=2, per_device_eval_batch_size=1)
trainer = CotrainTrainer(model := Model(fail, after=14), settings, recipe=recipe)
with suppress(InterruptedError):
    trainer.train()
report |= {"broken": model.samples, "log": trainer.state.log_history[0]}
report |= {"metrics": trainer.evaluate(), "evaluated": model.evaluated}


def die(model):
    path.with_name(f"trainer-{dist.get_rank()}.json").write_text(json.dumps(report | {"resumed": model.samples}))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


CotrainTrainer(Model(die, after=14), settings, recipe=recipe).train(resume_from_checkpoint=True)
