"""`cotrain precompute`: text, latents and actions."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from cotrain.cli.arguments import EmbodimentName, Overrides, Recipe, TokenizerName, recipe_from, say

if TYPE_CHECKING:
    from cotrain.precompute import Summary

app = typer.Typer(
    help="Run a frozen encoder once, and store what it makes. For several GPUs, start it with torchrun.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

EncoderName = Annotated[
    str | None, typer.Option(help="A hub name, a folder, or module:callable. By default the recipe's or the store's.")
]
Output = Annotated[
    str | None, typer.Option("--output", "-o", help="The store's folder or address. By default the recipe's.")
]
BatchSize = Annotated[int, typer.Option(min=1, help="How many are encoded at once.")]
Precision = Annotated[
    str | None, typer.Option(help="What a built-in encoder computes in: float32, the default, or bfloat16.")
]
Device = Annotated[str | None, typer.Option(help="By default this rank's GPU, if there is one.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say how much would be stored.")]


@app.command()
def text(
    recipe: Recipe,
    overrides: Overrides = None,
    encoder: EncoderName = None,
    output: Output = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    batch_size: BatchSize = 32,
    precision: Precision = None,
    device: Device = None,
    dry_run: DryRun = False,
) -> None:
    """Store the embedding of every prompt that the recipe can give."""
    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    from cotrain.precompute import precompute_text

    summary = precompute_text(
        mixture, encoder, output, batch_size=batch_size, precision=precision, device=device, dry_run=dry_run
    )
    _report(summary, "text", "prompts", dry_run=dry_run)


@app.command()
def latents(
    recipe: Recipe,
    overrides: Overrides = None,
    encoder: EncoderName = None,
    output: Output = None,
    every: Annotated[
        int | None, typer.Option(min=1, help="Take every so many starts. By default as the store does, or 8.")
    ] = None,
    augmentations: Annotated[
        int | None,
        typer.Option(min=0, help="Of each window; 0 stores it once, unaugmented. By default as the store has, or 0."),
    ] = None,
    embodiment: EmbodimentName = None,
    batch_size: BatchSize = 1,
    precision: Precision = None,
    device: Device = None,
    dry_run: DryRun = False,
) -> None:
    """Store the latents of a set of windows."""
    mixture = recipe_from(recipe, overrides, embodiment)
    from cotrain.precompute import precompute_latents

    summary = precompute_latents(
        mixture,
        encoder,
        output,
        every=every,
        augmentations=augmentations,
        batch_size=batch_size,
        precision=precision,
        device=device,
        dry_run=dry_run,
    )
    _report(summary, "latents", "windows", dry_run=dry_run)


@app.command()
def actions(
    recipe: Recipe,
    output: Annotated[str, typer.Option("--output", "-o", help="The folder or address of the annotations.")],
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="module:callable. By default the one that made the folder.")] = None,
    embodiment: EmbodimentName = None,
    batch_size: BatchSize = 8,
    device: Device = None,
    dry_run: DryRun = False,
) -> None:
    """Label clips with an inverse-dynamics or latent-action model, and write annotations."""
    mixture = recipe_from(recipe, overrides, embodiment)
    from cotrain.precompute import precompute_actions

    summary = precompute_actions(mixture, model, output, batch_size=batch_size, device=device, dry_run=dry_run)
    _report(summary, "actions", "model-labelled episodes", dry_run=dry_run)


def _report(summary: "Summary", kind: str, what: str, *, dry_run: bool) -> None:
    if not dry_run and os.environ.get("RANK", "0") == "0":
        say(f"Added {summary.new_entries:,} {what}, so the store has all {summary.entries:,} of the recipe's.")
        use = "list under the dataset's `annotations`: " if kind == "actions" else f"set precomputed.{kind}="
        say(f"To use it, {use}{summary.location}")
