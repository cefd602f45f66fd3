"""The samples to show, and one self-contained HTML page of them. `page.html` lays it out."""

import base64
import io
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from cotrain.artifacts.checkpoint import stored_processor
from cotrain.artifacts.state import STATE_VERSION
from cotrain.artifacts.statistics import read_stored
from cotrain.errors import CotrainError, DataFault
from cotrain.loader.metrics import FaultLog
from cotrain.loader.resume import ResumedState
from cotrain.loader.sample import SampleLoader
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.diagnostics import dimension_labels
from cotrain.mixture.mixture import BoundMixture, mixture_rows
from cotrain.recipe.embodiment import Slot
from cotrain.samples.assembly import Sample
from cotrain.sampling.sampler import NO_POSITION, Phase, Sampler, shares_at
from cotrain.steps.normalize import MotionCodec
from cotrain.text.tokenizer import Tokenizer
from cotrain.tools.distributions import MUCH_CLAMPED, Distribution, distributions
from cotrain.tools.preview.pictures import as_canvases, context_pictures, flags_of, provenance, write_clip

log = logging.getLogger(__name__)

_TRIES_PER_CLIP = 5

_BINS = 44
_REACH = 1.1  # of a histogram, so that what is clamped lands in the outer bins


def examples(mixture: BoundMixture, clips: int) -> Iterator[Sample]:
    """Some augmented windows of each dataset, from different episodes where it has enough."""
    loader, faults, tries = SampleLoader(mixture), FaultLog(mixture), clips * _TRIES_PER_CLIP
    for number, dataset in enumerate(mixture.datasets):
        starts = dataset.training if dataset.training.count else dataset.validation
        if not starts.count:
            continue
        alone = Sampler([starts], [Phase.first([{0: 1}])], mixture.recipe.seed)
        draws = [alone[number * tries + nth]._replace(dataset=number) for nth in range(tries)]
        one_each = {index.episode: index for index in draws}
        shown = 0
        for index in dict.fromkeys([*one_each.values(), *draws]):
            try:
                yield _named(mixture, faults.checked(loader.load_exactly(index))) | {"position": np.array(NO_POSITION)}
            except DataFault as fault:
                log.warning("%s, episode %d: %s", fault.dataset, fault.episode, fault)
                continue
            shown += 1
            if shown == clips:
                break
        if not shown:
            raise CotrainError(
                "none of the windows tried can be read.", "Run `cotrain check` on it.", file=dataset.entry.path
            )


def as_in_checkpoint(mixture: BoundMixture, checkpoint: Path) -> tuple[BoundMixture, Sampler]:
    """With the run's statistics and ids, and the weights that it had at each position."""
    _, state = read_stored(checkpoint)
    tokenizer = stored_processor(state, 0, checkpoint)[1].with_settings(
        mixture.recipe.text.length, mixture.recipe.text.pad_token
    )
    resumed = ResumedState.of(state, mixture, mixture, tokenizer)
    if resumed.changes:
        cause = f"was made with another stream (then -> now):{resumed.changes}\n"
        raise CotrainError(cause, "Give the recipe and the overrides of that run.", file=checkpoint)
    if state["version"] < STATE_VERSION:
        raise CotrainError(
            "its samples came in an order that is gone.", "Use cotrain 0.1 to see them.", file=checkpoint
        )
    return resumed.mixture, resumed.sampler


def samples_at(mixture: BoundMixture, sampler: Sampler, positions: Iterable[int]) -> Iterator[Sample]:
    loader, faults = SampleLoader(mixture), FaultLog(mixture)
    return (_named(mixture, faults.checked(loader.load_sample(sampler[position]))) for position in positions)


def _named(mixture: BoundMixture, sample: Sample) -> Sample:
    """With the episode's name, and for each camera its file and where in that the clip lies."""
    dataset, number = mixture.datasets[int(sample["dataset_index"])], int(sample["episode_index"])
    first, last = sample["frame_index"][[0, -1]].tolist()
    tracks = [dataset.reader.track(dataset.episode_numbered(number), key) for key in dataset.robot.cameras if key]
    sources = [f"{footage.file.name}, {footage.bounds(first, last, episode)}" for footage, episode in tracks]
    return as_canvases(sample) | {
        "episode_name": dataset.episode_labels([number])[0],
        "sources": list(dict.fromkeys(sources)),
    }


def render_page(mixture: BoundMixture, samples: Iterable[Sample], tokenizer: Tokenizer | None) -> str:
    clips: dict[int, list[dict[str, Any]]] = {}
    for sample in samples:
        clips.setdefault(int(sample["dataset_index"]), []).append(_clip(mixture, sample, tokenizer))
    datasets = [
        {
            "name": mixture.datasets[index].name,
            "embodiment": mixture.datasets[index].robot.embodiment.name,
            "notes": mixture.datasets[index].notes + tuple(f"{one}." for one in mixture.datasets[index].curation),
            "clips": shown,
            "histograms": [_histogram(one) for one in distributions(mixture.datasets[index], mixture.codecs[index])],
        }
        for index, shown in clips.items()
    ]
    heading, *rows = mixture_rows(mixture)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((Path(__file__).parent / "page.html").read_text(encoding="utf-8"))
    [shares] = shares_at(mixture.weights, [0])
    return template.render(
        recipe=mixture.recipe,
        shapes=mixture.shapes if mixture.recipe.batching == "by_shape" else None,
        heading=heading,
        rows=list(zip(rows, shares, strict=True)),
        datasets=datasets,
        limit=mixture.recipe.text.length,
        much_clamped=MUCH_CLAMPED,
    )


def frames_per_second(mixture: BoundMixture, dataset: int) -> float:
    """At which a clip plays in real time."""
    return mixture.datasets[dataset].robot.steps_per_second / mixture.recipe.window.frame_stride


def _clip(mixture: BoundMixture, sample: Sample, tokenizer: Tokenizer | None) -> dict[str, Any]:
    dataset = mixture.datasets[index := int(sample["dataset_index"])]
    embodiment = dataset.robot.embodiment
    with tempfile.TemporaryDirectory() as folder:
        write_clip(path := Path(folder) / "clip.mp4", sample["images"], frames_per_second(mixture, index))
        video = base64.b64encode(path.read_bytes()).decode()
    labels = [
        view.name + " (black)" * (not shown)
        for view, shown in zip(embodiment.listed_views, sample["view_mask"], strict=False)
    ]
    count = mixture.view_count
    apart = tuple(Slot(top=0, left=nth / count, height=1, width=1 / count) for nth in range(count))
    slots = embodiment.slots if mixture.recipe.video.tile else apart
    labels += ["unused"] * (len(slots) - len(labels))
    return {
        "video": video,
        "size": sample["images"].shape[1:3],
        "steps": len(sample["action"]),
        "stills": [(label, _jpeg(picture)) for label, picture in context_pictures(sample)],
        "slots": list(zip(slots, labels, strict=True)),
        "provenance": provenance(sample, [dataset.name for dataset in mixture.datasets]),
        "sources": sample["sources"],
        "flags": [f"id {sample['embodiment_id']}", *flags_of(sample)],
        "padded_frames": int((~sample["frame_mask"]).sum()),
        "prompt": str(sample["text"]),
        "tokens": tokenizer.count(sample["text"]) if tokenizer else None,
        "charts": _charts(dataset, mixture.codecs[index], sample),
        "paths": {} if mixture.recipe.window.offsets else _paths(mixture.codecs[index], sample),
        "real_dimensions": int(sample["action_mask"].any(axis=0).sum()),
    }


def _jpeg(picture: np.ndarray) -> str:
    Image.fromarray(picture).save(content := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()


def _charts(dataset: BoundDataset, codec: MotionCodec, sample: Sample) -> list[dict[str, Any]]:
    """A chart for each action part, with a line for each real dimension."""
    action, mask = sample["action"], sample["action_mask"]
    parts = dataset.chain.output.split("action", codec.action_places)
    labels = dict(zip(codec.action_places.tolist(), dimension_labels(dataset, "action"), strict=True))
    if sample["is_lapa_instance"] or (sample["is_dream_instance"] and not dataset.borrows_statistics):
        parts, labels = {"pseudo-action": np.arange(action.shape[1])}, {at: str(at) for at in range(action.shape[1])}
    charts = []
    for name, dimensions in parts.items():
        reach = max(1.0, float(np.abs(action[:, dimensions]).max()))
        lines = {
            labels[at]: _outline(np.arange(len(action)) + 0.5, -action[:, at] / reach, mask[:, at])
            for at in dimensions
            if mask[:, at].any()
        }
        masked = np.flatnonzero(~mask[:, dimensions].any(axis=1)).tolist()
        charts.append({"name": name, "reach": reach, "lines": lines, "masked": masked})
    return charts


def _paths(codec: MotionCodec, sample: Sample) -> dict[str, str]:
    """By pose, its position's x and y after the steps, all on one scale in the unit square. Changes are no path."""
    space = codec.chain.output
    places = space.split("action", np.arange(len(codec.action_places)))
    names = [name for name, part in space.action.items() if name.endswith("_position") and part.width == 3]
    names = [name for name in names if space.action[name].dimensions[0].anchor != "previous"]
    if not names or sample["is_lapa_instance"] or sample["is_dream_instance"]:
        return {}
    blocks = sample["action"][:, codec.action_places].reshape(len(sample["state"]), -1, len(codec.action_places))
    values = codec.normalizers["action"].inverse(blocks).reshape(len(sample["action"]), -1)
    is_real = sample["action_mask"][:, codec.action_places]
    points = np.stack([np.where(is_real, values, np.nan)[:, places[name][:2]] for name in names])  # [poses, A, 2]
    low, high = np.fmin.reduce(points, axis=(0, 1)), np.fmax.reduce(points, axis=(0, 1))
    points = 0.5 + (points - (low + high) / 2) / max((high - low).max(), 1e-9)
    outlines = (_outline(x, y, ~np.isnan(x)) for x, y in points.swapaxes(1, 2))
    return {name.removesuffix("_position"): one for name, one in zip(names, outlines, strict=True) if one}


def _outline(x: np.ndarray, y: np.ndarray, is_real: np.ndarray) -> str:
    """An SVG path that breaks where a step is masked."""
    follows = np.append(False, is_real[:-1])
    return "".join(f"{'L' if follows[at] else 'M'}{x[at]:.3f},{y[at]:.3f}h0" for at in np.flatnonzero(is_real))


def _histogram(one: Distribution) -> dict[str, Any]:
    values = one.values[np.isfinite(one.values)]
    reach = _REACH if one.clamped else _REACH * max(1.0, float(np.abs(values).max(initial=0)))
    counts, _ = np.histogram(np.clip(values, -reach, reach), _BINS, (-reach, reach))
    heights = np.sqrt(counts / max(counts.max(), 1))  # so that rare values stay visible
    outline = "M0,1" + "".join(f"V{1 - height:.2f}h1" for height in heights) + "V1z"
    edges = [_BINS / 2 * (1 + side / reach) for side in (-1, 1)]
    return {
        "kind": one.kind,
        "label": one.label,
        "clamped": one.clamped,
        "outline": outline,
        "edges": edges,
        "bins": _BINS,
    }
