"""`cotrain preview`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from cotrain.cli.arguments import (
    EmbodimentName,
    Overrides,
    Recipe,
    TokenizerName,
    output_of,
    recipe_from,
    say,
)
from cotrain.errors import CotrainError
from cotrain.output import write_text

log = logging.getLogger(__name__)


def preview(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A page (.html), a contact sheet (.png) or a clip (.mp4).")
    ] = Path("look.html"),
    position: Annotated[
        int | None, typer.Option(min=0, max=10**18, help="Show the training sample at this position.")
    ] = None,
    clips: Annotated[int, typer.Option(min=1, help="Clips for each dataset.")] = 3,
) -> None:
    """Show what the model will see."""
    from itertools import chain

    from cotrain.mixture.mixture import BoundMixture
    from cotrain.text.tokenizer import load_tokenizer
    from cotrain.tools.preview.page import examples, frames_per_second, render_page, sample_at
    from cotrain.tools.preview.pictures import contact_sheet, write_clip

    if (kind := output.suffix.lower()) not in (".html", ".png", ".mp4"):
        raise CotrainError("the ending says what to write.", "Use .html, .png or .mp4.", file=output)
    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    output_of(mixture, output)
    if position is not None and mixture.precomputed.latents:
        raise CotrainError(
            "The samples of a run from stored latents have no pictures to show.",
            "`data.sample_at(position)` gives the episode and the start, and `data.sample` the pictures of those.",
        )
    bound = BoundMixture.open(mixture.without_stores)
    bound.probe_cameras()
    samples = examples(bound, clips) if position is None else iter([sample_at(bound, position)])
    if kind == ".png":
        contact_sheet(samples, [dataset.name for dataset in bound.datasets]).save(output)
    elif kind == ".mp4":
        first = next(samples)
        frames = chain.from_iterable(sample["images"] for sample in chain([first], samples))
        write_clip(output, frames, frames_per_second(bound, int(first["dataset_index"])))
    else:
        try:
            counter = load_tokenizer(mixture.tokenizer)
        except CotrainError as error:
            log.warning("Going on without token counts: %s", error)
            counter = None
        write_text(output, render_page(bound, samples, counter))
    say(f"Wrote {output}.")
