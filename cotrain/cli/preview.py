"""`cotrain preview`."""

import logging
import re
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
from cotrain.progress import tracked

log = logging.getLogger(__name__)

_MOST_POSITIONS = 1024


def preview(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A page (.html), a contact sheet (.png) or a clip (.mp4).")
    ] = Path("look.html"),
    position: Annotated[
        list[str] | None,
        typer.Option(help="Show the training sample at this position, or those of START:STOP. It may be repeated."),
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Show the samples as this run had them, with its weights and statistics.")
    ] = None,
    clips: Annotated[int, typer.Option(min=1, help="Clips for each dataset.")] = 3,
) -> None:
    """Show what the model will see."""
    from itertools import chain

    import numpy as np
    from PIL import Image

    from cotrain.mixture.mixture import BoundMixture
    from cotrain.text.tokenizer import load_tokenizer
    from cotrain.tools.preview.page import as_in_checkpoint, examples, frames_per_second, render_page, samples_at
    from cotrain.tools.preview.pictures import contact_sheet, write_clip

    if (kind := output.suffix.lower()) not in (".html", ".png", ".mp4"):
        raise CotrainError("the ending says what to write.", "Use .html, .png or .mp4.", file=output)
    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    output_of(mixture, output)
    positions = _positions(position or [])
    if positions and mixture.precomputed.latents:
        raise CotrainError(
            "The samples of a run from stored latents have no pictures to show.",
            "`data.sample_at(position)` gives the episode and the start, and `data.sample` the pictures of those.",
        )
    bound = BoundMixture.open(mixture.without_stores)
    bound.probe_cameras()
    bound, sampler = as_in_checkpoint(bound, checkpoint) if checkpoint else (bound, bound.sampler())
    sampler = sampler if checkpoint else sampler.for_batches(0, mixture.samples_per_batch(1))
    samples = samples_at(bound, sampler, positions) if positions else examples(bound, clips)
    samples = tracked(samples, "Rendering clips", len(positions) or clips * len(bound.datasets))
    if kind == ".png":
        contact_sheet(samples, [dataset.name for dataset in bound.datasets]).save(output)
    elif kind == ".mp4":
        first = next(samples)
        shown = chain.from_iterable(sample["images"] for sample in chain([first], samples))
        size = first["images"].shape[2:0:-1]
        frames = (np.asarray(Image.fromarray(frame).resize(size)) for frame in shown)  # canvases may differ
        write_clip(output, frames, frames_per_second(bound, int(first["dataset_index"])))
    else:
        try:
            counter = load_tokenizer(mixture.tokenizer)
        except CotrainError as error:
            log.warning("Going on without token counts: %s", error)
            counter = None
        write_text(output, render_page(bound, samples, counter))
    say(f"Wrote {output}.")


def _positions(words: list[str]) -> list[int]:
    positions: list[int] = []
    for word in words:
        match = re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", word)
        run = range(int(match[1]), int(match[2] or int(match[1]) + 1)) if match else range(0)
        if not 0 < len(run) <= _MOST_POSITIONS - len(positions):
            raise typer.BadParameter(
                f"--position {word}: give numbers or START:STOP, {_MOST_POSITIONS} at most in all."
            )
        positions += run
    return positions
