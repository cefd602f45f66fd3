"""The CPU that a sample takes under CotrainTrainer, against the data module under Lightning's Trainer.

Both train a model of one number on the same samples. The trainers' own work and the workers' are included.
"""

import tempfile

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from running import in_turns, parser, spread
from transformers import TrainingArguments
from workloads import build

from cotrain import CotrainDataModule, CotrainTrainer

BATCH_SIZE = 4
WARM_STEPS = 16


class Clocked(LightningModule):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps, self.taken, self.seconds = steps, 0, []

    def forward(self, **batch):
        self.taken += 1
        if self.taken in (WARM_STEPS, WARM_STEPS + self.steps):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.seconds.append(sum(sum(process.cpu_times()[:2]) for process in processes))
        return {"loss": self.weight * batch["action"].mean()}

    def training_step(self, batch, batch_idx):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def milliseconds_a_sample(self) -> float:
        return 1000 * (self.seconds[1] - self.seconds[0]) / (self.steps * BATCH_SIZE)


def under_lightning(recipe: dict, steps: int) -> float:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(max_steps=WARM_STEPS + steps, accelerator="cpu", **quiet)
    trainer.fit(model := Clocked(steps), CotrainDataModule(recipe, batch_size=BATCH_SIZE))
    return model.milliseconds_a_sample()


def under_transformers(recipe: dict, steps: int) -> float:
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=BATCH_SIZE, max_steps=WARM_STEPS + steps, **quiet
        )
        CotrainTrainer(model := Clocked(steps), arguments, recipe=recipe).train()
    return model.milliseconds_a_sample()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=256)
    given = arguments.parse_args()
    torch.set_num_threads(1)
    entry = {"path": str(build("h264", given.footage, given.folder)), "embodiment": "oxe_droid"}
    recipe = {"datasets": [entry], "tokenizer": given.tokenizer}
    contenders = {
        "CotrainDataModule": lambda: under_lightning(recipe, given.steps),
        "CotrainTrainer": lambda: under_transformers(recipe, given.steps),
    }
    results = in_turns(contenders, given.repeats)
    for name, values in results.items():
        print(f"{name}: {spread(values, 1)} ms of CPU a sample")
    print(f"Ratio: {spread([ours / theirs for theirs, ours in zip(*results.values(), strict=True)], 2)}")


if __name__ == "__main__":
    main()
