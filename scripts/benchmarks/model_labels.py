"""The demo's robot with and without model-labelled clips, over several seeds. It runs docs/cotraining.md's example."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from cotrain import Processor
from cotrain.demo.trials import success_rate
from cotrain.example.model import WorldActionModel

SEEDS = range(5)
PAGE = (Path(__file__).parents[2] / "docs/cotraining.md").read_text()
SECTION = PAGE.partition("## Labelling clips with a model")[2].partition("\n## ")[0]


def run(command: str, folder: str) -> None:
    words = [sys.executable, "-m", *shlex.split(command, comments=True)]
    subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def successes(folder: str, seed: int) -> list[float]:
    """Without the clips, and with them."""
    demo, script, commands = re.findall(r"```\w+\n(.*?)```", SECTION, re.DOTALL)
    label, fit = commands.splitlines()
    run(demo.replace("demo", f"demo --seed {seed}", 1), folder)
    subprocess.run([sys.executable, "-c", script.replace("rng(7)", f"rng({7 + seed})")], cwd=folder, check=True)
    run(label, folder)
    rates = []
    for name in ("few", "both"):
        run(f"{fit.replace('both', name)}-{name} seed={seed}", folder)
        checkpoint = Path(folder, f"run-{name}/last.ckpt")
        model = WorldActionModel.load_from_checkpoint(checkpoint, "cpu").eval()
        rates.append(success_rate(Processor.from_checkpoint(checkpoint, "one_arm"), model.predict, seed))
    return rates


os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
rows = []
for number in SEEDS:
    with tempfile.TemporaryDirectory() as scratch:
        rows.append(successes(scratch, number))
    print(f"seed {number}: without {rows[-1][0]:.0%}, with {rows[-1][1]:.0%}", flush=True)
print("mean", np.mean(rows, axis=0))
