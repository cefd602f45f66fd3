"""The one function that makes a sample: rows, steps, prompt, decoding, painting and the user's transforms.

It runs in a worker process, or with none in the caller's thread. So this module does not import torch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.loader.frame_cache import FrameCache
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.mixture import Mixture
from cotrain.samples.assembly import Sample, context_keys, draw_scene, picture_keys, split_context
from cotrain.samples.canvas_spec import Adjustment, CanvasSpec, RenderResult
from cotrain.samples.transforms import Transforms
from cotrain.samples.window import draft_sample, read_window
from cotrain.sampling.sampler import SampleIndex
from cotrain.storage.base import Missing
from cotrain.storage.prefetch import FetchThreads
from cotrain.video.frames import Clip, Frames

if TYPE_CHECKING:
    from cotrain.stores.latents import LatentStore

_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class Canvases:
    """Where one sample's pictures are painted."""

    images: np.ndarray  # uint8 [T, H, W, 3], or with the views apart [V, T, H, W, 3]
    context: np.ndarray  # likewise of C frames: the history, and then the goal


@dataclass(frozen=True)
class Loaded:
    """A sample, and what was met on the way. Faults are reported when it is due, so reading ahead changes nothing."""

    sample: Sample | None  # None if every stand-in was bad too
    faults: tuple[DataFault, ...] = ()
    adjustments: tuple[Adjustment, ...] = ()


def memory_shape(mixture: BoundMixture, indices: Sequence[SampleIndex]) -> tuple[int, ...]:
    """Of the uint8 that a batch's pictures are painted into."""
    recipe = mixture.recipes[indices[0].dataset]
    frames = recipe.window.frames_in(mixture.blocks_of(indices[0])) + recipe.window.context_frames
    return len(indices), *recipe.video.shape(frames, mixture.view_count)


def split_memory(memory: np.ndarray, context_frames: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch's memory holds all its images, [B, ..., T, H, W, 3], and then all its context, [B, ..., C, H, W, 3]."""
    leading, frames, picture = memory.shape[:-4], memory.shape[-4] - context_frames, memory.shape[-3:]
    images, context = np.split(memory.reshape(-1, *picture), [math.prod(leading) * frames])
    return images.reshape(*leading, frames, *picture), context.reshape(*leading, context_frames, *picture)


class SampleLoader:
    """All that it takes to load a mixture's samples. Each worker is sent a copy."""

    def __init__(self, mixture: BoundMixture, latents: "LatentStore | None" = None) -> None:
        self.mixture, self.latents, self.frame_cache = mixture, latents, FrameCache()
        self._transforms = Transforms.of(mixture.recipe.transforms)
        self._threads: dict[type, FetchThreads] = {}  # by format

    def canvases(self, memory: np.ndarray, row: int = 0) -> Canvases:
        """One sample's part of a batch's memory."""
        images, context = split_memory(memory, self.mixture.recipe.window.context_frames)
        return Canvases(images[row], context[row])

    def new_canvases(self, index: SampleIndex) -> Canvases:
        return self.canvases(np.empty(memory_shape(self.mixture, [index]), np.uint8))

    def load_sample(self, index: SampleIndex, out: Canvases | None = None) -> Loaded:
        """The window's sample or, if its data is bad, that of a stand-in."""
        out, tried = out or self.new_canvases(index), index
        faults: list[DataFault] = []
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            try:
                loaded = self.load_exactly(tried, out)
            except DataFault as fault:
                faults.append(_without_tracebacks(fault))
                tried = self.mixture.stand_in(index, attempt)
            else:
                return Loaded(loaded.sample, tuple(faults), loaded.adjustments)
        return Loaded(None, tuple(faults))

    def load_exactly(self, index: SampleIndex, out: Canvases | None = None) -> Loaded:
        """With no stand-in: bad data is a `DataFault`."""
        out = out or self.new_canvases(index)
        with self.blaming(index):
            draft = draft_sample(self.mixture, index, is_stored=self.latents is not None)
            if self.latents:
                result = self.latents.read(index, len(draft.real_frames))
            else:
                assert draft.scene
                result = self.render(index, draft.scene, draft.rows, out)
        frame_mask = draft.real_frames & result.frames[: len(draft.real_frames)]
        pictures = picture_keys(out.images, frame_mask, result.views, self.mixture.view_count)
        if result.tensors is not None:
            pictures = result.tensors | {key: value for key, value in pictures.items() if key != "images"}
        sample = draft.values | pictures | context_keys(out.context, draft.values.get("history_mask"))
        return Loaded(self._transforms(sample, draft.transform_seed), adjustments=result.adjustments)

    def render(self, index: SampleIndex, scene: CanvasSpec, rows: np.ndarray, out: Canvases) -> RenderResult:
        """Paint the frames of `rows`, int64 [T + C]. A required view that cannot be read is a `DataFault`."""
        from cotrain.render.canvas import paint_canvas  # numba, which a process with workers never needs

        clips, real, adjustments = self.read_views(index, scene, rows)
        window, context = np.split(np.arange(len(rows)), [out.images.shape[-4]])
        if len(context):
            paint_canvas(scene, [clip and clip.take(context) for clip in clips], out.context)
            clips = [clip and clip.take(window) for clip in clips]
        return RenderResult(real, paint_canvas(scene, clips, out.images), tuple(adjustments))

    def read_views(
        self, index: SampleIndex, scene: CanvasSpec, rows: np.ndarray
    ) -> tuple[list[Clip | None], np.ndarray, list[Adjustment]]:
        """Each view's clip, or None for black; bool [rows], false where a frame is missing; what was tolerated."""
        dataset = self.mixture.datasets[index.dataset]
        cameras = dataset.robot.cameras if index.episode >= 0 else ()
        clips: list[Clip | None] = [None] * len(cameras)
        real = np.ones(len(rows), bool)
        faults: list[DataFault] = []
        decoded: dict[str, Frames] = {}  # several views may show regions of one camera
        messages: dict[str, tuple[str, bool]] = {}  # by kind, with whether it is damage
        for number, (view, camera) in enumerate(zip(scene.views, cameras, strict=False)):
            if not camera:
                continue
            try:
                frames = decoded[camera] = decoded.get(camera) or self._frames(index, camera, rows)
            except DataFault as fault:
                if not view.optional:
                    raise
                faults.append(_without_tracebacks(fault))
                messages[f"black {view.name}"] = (
                    f"the optional view {view.name!r} is black. {fault}",
                    not isinstance(fault, Missing),
                )
                continue
            # A view that the recipe turns is turned from the stored frames, or a fix by hand would be made twice.
            is_turned = view.quarter_turns or view.flip_axes
            clips[number] = frames.clip if is_turned else frames.clip.oriented(**vars(frames.upright))
            real &= frames.real
            if frames.adjustment:
                file = dataset.reader.track(index.episode, camera).footage.file
                messages[frames.adjustment] = f"{file}: {frames.adjustment}.", False
        if faults and not any(clips):
            raise faults[0].within("no view can be read")
        episode = int(dataset.index.ids[index.episode])
        return clips, real, [Adjustment(dataset.name, episode, kind, *rest) for kind, rest in messages.items()]

    def fetch(self, index: SampleIndex) -> None:
        """Begin to bring a queued sample's remote bytes into the block cache, on other threads."""
        dataset, seed = self.mixture.datasets[index.dataset], self.mixture.recipe.seed
        if index.episode < 0:
            return
        if self.latents:
            self.latents.expect(index)
        if not dataset.is_remote:
            return
        window = dataset.window_rows(index.episode, index.start, index.goal_draw(seed))
        rows = window.pictures  # those of padded blocks repeat one that is shown

        def fetch_frames(camera: str) -> None:
            if not self.frame_cache.get(index.dataset, camera, index.episode, rows):
                dataset.reader.track(index.episode, camera).fetch(rows)

        kind = type(dataset.reader.format)
        threads = self._threads.setdefault(kind, FetchThreads(kind.fetches_at_once))
        for camera in () if self.latents else dict.fromkeys(filter(None, dataset.robot.cameras)):
            threads.take(partial(fetch_frames, camera))
        threads.take(partial(read_window, dataset, index.episode, window))

    @contextmanager
    def blaming(self, index: SampleIndex) -> Iterator[None]:
        """Gives an error its dataset and episode. One that ends the run also names them in its message."""
        try:
            yield
        except CotrainError as error:
            dataset = self.mixture.datasets[index.dataset]
            episode = int(dataset.index.ids[index.episode]) if index.episode >= 0 else -1
            blamed = error.about(dataset=dataset.name, episode=episode)
            where = f"{dataset.entry.path}, episode {episode}, start {index.start}"
            raise (blamed if isinstance(error, DataFault) else blamed.within(where)) from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_threads": {}}

    def _frames(self, index: SampleIndex, camera: str, rows: np.ndarray) -> Frames:
        place = index.dataset, camera, index.episode, rows
        frames = self.frame_cache.get(*place)
        if frames is None:
            frames = self.mixture.datasets[index.dataset].reader.track(index.episode, camera).read(rows)
            self.frame_cache.put(*place, frames)
        return frames


def load_row(loader: SampleLoader, memory: np.ndarray, index: SampleIndex, row: int) -> Loaded:
    """A pool's job. Pictures that fit the batch's memory stay there, and are None in the sample."""
    out = loader.canvases(memory, row)
    loaded = loader.load_sample(index, out)
    if loaded.sample is None:
        return loaded
    sample, canvases = dict(loaded.sample), _by_key(out, loader.mixture.recipe)
    # Arrays that a transform has made may be views of any canvas, so they are copied before one is written.
    for key, value in sample.items():
        if isinstance(value, np.ndarray) and np.may_share_memory(value, memory):
            sample[key] = None if key in canvases and _is_same(value, canvases[key]) else value.copy()
    for key, canvas in canvases.items():
        value = sample.get(key)
        if isinstance(value, np.ndarray) and (value.shape, value.dtype) == (canvas.shape, canvas.dtype):
            canvas[...], sample[key] = value, None
    return replace(loaded, sample=sample)


def render_row(
    loader: SampleLoader, memory: np.ndarray, index: SampleIndex, row: int, key: int
) -> RenderResult | DataFault:
    """A pool's job: only the pictures, for a store of latents."""
    dataset, recipe = loader.mixture.datasets[index.dataset], loader.mixture.recipes[index.dataset]
    # Drawn from the window's key, so that it does not depend on the rank, the run, or the recipe's other datasets.
    rng = np.random.default_rng(key % 2**64) if index.augmentation else None
    scene, _ = draw_scene(dataset.robot.embodiment, recipe, rng)
    rows = dataset.window_rows(index.episode, index.start).pictures[: memory.shape[-4]]
    try:
        return loader.render(index, scene, rows, loader.canvases(memory, row))
    except DataFault as fault:
        return _without_tracebacks(fault)


def fetch_row(loader: SampleLoader, index: SampleIndex, *_: object, borrow: Callable[[], None] | None = None) -> None:
    if borrow:
        borrow()
    loader.fetch(index)


def with_pictures(sample: Sample, out: Canvases, recipe: Mixture) -> Sample:
    """The sample that `load_row` gave, whole again."""
    return sample | {key: canvas for key, canvas in _by_key(out, recipe).items() if sample.get(key, ...) is None}


def _without_tracebacks(fault: DataFault) -> DataFault:
    """Their frames hold both the error and its batch's memory, which would then wait for the garbage collector."""
    error: BaseException | None = fault
    while error:
        error.__traceback__, error = None, error.__cause__ or error.__context__
    return fault


def _by_key(out: Canvases, recipe: Mixture) -> dict[str, np.ndarray]:
    return {recipe.video.key: out.images, **split_context(out.context, len(recipe.window.history))}


def _is_same(value: np.ndarray, other: np.ndarray) -> bool:
    return value.__array_interface__ == other.__array_interface__
