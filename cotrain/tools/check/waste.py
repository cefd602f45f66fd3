"""The shares of a recipe's pixels that tell a model nothing, and the keys that would remove each."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cotrain.arrays import evenly
from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.mixture import Mixture
from cotrain.render.canvas import fit
from cotrain.samples.canvas_spec import Augmentation, slot_box, view_specs

Waste = dict[str, float]  # by kind, a share of the pixels; no pixel counts twice

_WINDOWS = 512  # that stand for a dataset's
_BY_SHAPE = "`batching: by_shape`"
_REMEDIES = {
    "black": f"`layout: row` with no absent view and no `resize: pad`, and its own `video` under {_BY_SHAPE}",
    "doubled": f"`layout: row`, and its own `video` under {_BY_SHAPE}",
    "upscaled": f"a smaller `video`, which under {_BY_SHAPE} may be its own",
    "padded": f"{_BY_SHAPE}, or for the ends of blocks `window.short: drop`; with `offsets`, their `skip_last`",
}


def waste_of(dataset: BoundDataset, recipe: Mixture, view_count: int) -> tuple[Waste, float]:
    """With the pixels in its average sample. Padded frames count as that, whatever they show."""
    own = recipe.for_entry(dataset.entry)
    frames, real = _frames(dataset, own)
    area = int(np.prod(own.video.shape(1, view_count)[:-1]))
    shown = doubled = upscaled = 0.0
    embodiment = dataset.robot.embodiment
    views = view_specs(embodiment, own.video.height, own.video.width, tile=own.video.tile)
    for view, camera in zip(views, dataset.robot.cameras, strict=True):
        if (stored := dataset.frame_formats.get(camera or "")) is None:
            continue
        turns = view.quarter_turns if view.quarter_turns or view.flip_axes else stored.upright.quarter_turns
        height, width = (stored.width, stored.height) if turns % 2 else (stored.height, stored.width)
        if view.region:
            region = slot_box(view.region, height, width)
            height, width = region.height, region.width
        place = fit(height, width, view.slot, repeat=view.repeat, mode=view.resize, crop=1, augmentation=Augmentation())
        rows, columns = place.target.height, place.target.width // view.repeat
        shown += rows * columns * view.repeat
        doubled += rows * columns * (view.repeat - 1)
        upscaled += rows * columns - min(rows, place.source.height) * min(columns, place.source.width)
    pixels = {"black": area - shown, "doubled": doubled, "upscaled": upscaled}
    return {kind: count / area * real / frames for kind, count in pixels.items()} | {
        "padded": 1 - real / frames
    }, area * frames


def _frames(dataset: BoundDataset, recipe: Mixture) -> tuple[float, float]:
    """In its average training sample: all, and those that are real."""
    starts, counts = dataset.training, []
    for sample in evenly(starts.steps, _WINDOWS).tolist():
        episode, start, _ = starts.window(sample, key=0)
        blocks = dataset.real_blocks(episode, start) if recipe.batching == "by_shape" else recipe.window.blocks
        frames = recipe.window.frames_in(blocks)
        counts.append((frames, dataset.window_rows(episode, start).real_frames[:frames].sum()))
    frames, real = np.mean(counts, axis=0).tolist()
    return frames, real


def overall(wastes: Sequence[tuple[Waste, float]], shares: Sequence[float]) -> Waste:
    pixels = [share * size for (_, size), share in zip(wastes, shares, strict=True)]
    return {kind: float(np.average([waste[kind] for waste, _ in wastes], weights=pixels)) for kind in _REMEDIES}


def waste_lines(total: Waste, by_dataset: Mapping[str, Waste]) -> Iterator[str]:
    yield f"Of the pixels, {', '.join(f'{share:.1%} are {kind}' for kind, share in total.items())}."
    for kind, remedy in _REMEDIES.items():
        worst = sorted(
            ((waste[kind], name) for name, waste in by_dataset.items() if waste[kind] >= 0.005), reverse=True
        )
        if named := ", ".join(f"{name} ({share:.0%})" for share, name in worst[:6]):
            yield f"  {kind.capitalize()} in {named}. Use {remedy}."
