"""The commands that train or time: demo, fit and bench."""

import json
import logging
import statistics
import subprocess
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cotrain.cli.arguments import (
    AsJson,
    EmbodimentName,
    Overrides,
    Recipe,
    TokenizerName,
    output_of,
    recipe_from,
    say,
    say_table,
)

if TYPE_CHECKING:
    from cotrain.recipe.mixture import Mixture

_COMPILE_KERNEL = "from cotrain.render.canvas import compile_kernel; compile_kernel()"

Steps = Annotated[int, typer.Option(min=1, help="Optimizer steps in all.")]
OutputFolder = Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")]


def demo(
    overrides: Overrides = None,
    output: OutputFolder = Path("cotrain-demo"),
    steps: Steps = 440,
    tokenizer: TokenizerName = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the scenes, the stream and the model.")] = 0,
    trials: Annotated[int, typer.Option(min=1, help="For each robot.")] = 50,
) -> None:
    """Render five small datasets, train on their mixture, and drive its robots."""
    from cotrain.demo.datasets import prepare_demo

    with subprocess.Popen([sys.executable, "-c", _COMPILE_KERNEL]):  # on a core that would stand idle
        path = prepare_demo(output, seed)
        import torch

        from cotrain.demo.trials import close_the_loop

    recipe = recipe_from(str(path), [f"seed={seed}", *(overrides or [])], None, tokenizer)
    torch.set_num_threads(1)  # the model is too small to gain from more, and the workers need the cores
    _train(recipe, steps, output)
    rates = close_the_loop(output, seed, trials)
    trained, random = (statistics.mean(column) for column in zip(*rates.values(), strict=True))
    say(f"\nClosed loop: the trained policy succeeds in {trained:.0%} of its trials, and a random one in {random:.0%}.")
    for name, (trained, random) in rates.items():
        say(f"  {name}: {trained:.0%} against {random:.0%}, on {trials} unseen scenes")
    say(f"Wrote {output / 'rollout.mp4'}. Next: cotrain preview {path} -o look.html")


def fit(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default the resumed run's, or a free cotrain-run[-N].")
    ] = None,
    steps: Steps = 50,
    devices: Annotated[int, typer.Option(min=1, help="GPUs, or processes where there is none.")] = 1,
    resume: Annotated[Path | None, typer.Option(help="A checkpoint to continue from.")] = None,
) -> None:
    """Train the small example model on a mixture."""
    from cotrain.example.fit import check_resumable, run_folder

    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    if resume:
        check_resumable(resume, mixture, steps)
    _train(mixture, steps, output_of(mixture, run_folder(output, resume)), devices, resume)


def _train(recipe: "Mixture", steps: int, folder: Path, devices: int = 1, resume: Path | None = None) -> None:
    from cotrain import CotrainDataModule
    from cotrain.example.fit import fit as fit_example
    from cotrain.tools.preview.pictures import contact_sheet

    # Lightning's advice is for whoever writes the Trainer, which here is not the user.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")

    data = CotrainDataModule(recipe.model_dump(mode="json", exclude_unset=True))
    if (outcome := fit_example(data, steps=steps, folder=folder, devices=devices, resume=resume)) is None:
        return
    names = data.dataset_names
    rows = [{key: value[0] for key, value in batch.items()} for batch in outcome.fixed_samples]
    written = [outcome.checkpoint]
    if "latents" not in rows[0]:
        contact_sheet(rows, names).save(picture := folder / "batch.png")
        written.insert(0, picture)
    say(f"{data}\n")
    if outcome.metrics:
        say_table(
            [
                ["dataset", "share of the samples trained on"],
                *([name, f"{outcome.metrics[f'data/share/{name}']:.1%}"] for name in names),
            ]
        )
    say(
        f"\nLoss on fixed samples: {outcome.loss_before:.3f} untrained, "
        f"{outcome.loss_after:.3f} after {outcome.steps} steps."
    )
    say(f"Wrote {' and '.join(map(str, written))}.")


def bench(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    samples: Annotated[int, typer.Option(min=1, help="Samples to time.")] = 512,
    as_json: AsJson = False,
) -> None:
    """Time the loader on your own data."""
    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    from cotrain.tools.bench import measure_speed, measure_stages

    speed, stages = measure_speed(mixture, samples), {} if mixture.precomputed.latents else measure_stages(mixture)
    if as_json:
        say(json.dumps({**asdict(speed), "cpu_ms_by_stage": stages}, indent=1))
        return
    say_table(
        [
            [
                "Samples a second",
                f"{speed.samples_per_second:.1f}, over {speed.samples} samples with {speed.workers} workers",
            ],
            [
                "CPU time a sample",
                f"{speed.cpu_ms_per_sample:.1f} ms, of which "
                f"{speed.training_process_cpu_ms_per_sample:.1f} in the training process",
            ],
            ["First batch", f"{speed.first_batch_s:.1f} s, set-up included"],
            ["Peak memory", f"{speed.peak_memory_mb:,.0f} MiB"],
        ]
    )
    if stages:
        say("\nWhere the time goes, for a sample that is not in the frame cache:")
        total = sum(stages.values())
        say_table([[f"  {name}", f"{ms:5.1f} ms", f"{ms / total:4.0%}"] for name, ms in stages.items()])
