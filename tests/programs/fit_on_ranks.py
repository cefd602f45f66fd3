"""Run one `fit` after another on every rank, and write down what each rank was given.

Usage: fit_on_ranks.py RUNS.json. A run has `name`, `recipe` and `flags`, and may have `resume`, `set_up_first`, and
`signal`: a signal's number, and the step at which the whole job gets it. Results go beside the file: NAME-RANK.json.
"""

import json
import logging
import os
import signal
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

from cotrain import CotrainDataModule, MixtureMonitor, StepCheckpoint
from cotrain.mixture import statistics as pooling
from tests.stream.recording import Recorder, trainer_with, workers

warnings = BufferingHandler(capacity=10_000)
logging.getLogger("cotrain").addHandler(warnings)
measured, measure = [], pooling.measure
pooling.measure = lambda *args: measured.append(1) or measure(*args)


class Reporter(Recorder):
    def __init__(self, run, folder):
        super().__init__()
        self.run, self.folder, self.metrics = run, folder, {}

    def on_train_batch_start(self, batch, batch_idx):
        number, step = self.run.get("signal", (None, None))
        if self.global_step == step:
            self.report()
            self.trainer.strategy.barrier()
            if self.global_rank == 0:
                os.killpg(0, number)

    def on_validation_end(self):
        self.metrics = {key: float(value) for key, value in self.trainer.callback_metrics.items()}

    def on_train_end(self):
        self.report()

    def report(self, **more):
        report = {
            "steps": self.steps,
            "evaluated": self.evaluated,
            "metrics": self.metrics,
            "weight": self.weight.item(),
            "monitor": next(one.latest for one in self.trainer.callbacks if isinstance(one, MixtureMonitor)),
            "warnings": [record.getMessage() for record in warnings.buffer],
            "measured": len(measured),
        }
        (self.folder / f"{self.run['name']}-{self.global_rank}.json").write_text(json.dumps(report | more))


def fit(run, folder):
    warnings.flush()
    data, model = CotrainDataModule(run["recipe"]), Reporter(run, folder)
    if run.get("set_up_first"):
        data.setup("fit")
        next(iter(data.train_dataloader()))
    saver = StepCheckpoint(folder / run["name"], "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = trainer_with(saver, MixtureMonitor(every_n_steps=1), **run["flags"])
    try:
        trainer.fit(model, datamodule=data, ckpt_path=run.get("resume"))
    except SystemExit:  # how Lightning ends after Ctrl-C
        model.report(workers=len(workers()))
        raise


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    for one in json.loads(Path(sys.argv[1]).read_text()):
        fit(one, Path(sys.argv[1]).parent)
