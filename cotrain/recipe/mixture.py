"""The mixture recipe: which datasets and episodes, in what shares, and how they are batched."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.recipe.conditions import Where
from cotrain.recipe.embodiment import Embodiment, Fraction, Instance
from cotrain.recipe.sample_format import Count, EmbodimentId, SampleFormat, Window
from cotrain.recipe.section import Section


class SkipIdle(Section):
    """No window starts where the robot then stands still."""

    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """A dimension stands still if it moves by no more than this share of its range in the dataset."""
    steps: PositiveInt | None = None
    """For how long all must stand still; by default one block."""
    parts: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The parts to watch; by default the whole state, and the action's absolute parts."""


def _switch(given: Any) -> Any:
    return ({} if given else None) if isinstance(given, bool) else given


SkipIdleOrSwitch = Annotated[SkipIdle | None, BeforeValidator(_switch, json_schema_input_type=SkipIdle | bool | None)]


def is_run(item: object) -> bool:
    """Whether an item of a list of episodes is 'START:STOP'."""
    return isinstance(item, str) and bool(re.fullmatch(r"\d{1,18}\s*:\s*\d{1,18}", item.strip()))


def _episode_or_run(given: Any) -> Any:
    is_name = isinstance(given, str) and re.search(r"[^\W\d]", given)
    if is_name or is_run(given):
        return given
    if isinstance(given, bool) or not re.fullmatch(r"\d{1,18}", str(given).strip()):
        raise ValueError(f"{given!r} is neither an episode's number or name, nor a quoted run such as '10:20'")
    return int(given)


def _not_negative(weight: float) -> float:
    if weight < 0:
        raise ValueError(f"{weight} is negative; a weight is a share of the samples, so use 0 or more")
    return weight


Episodes = tuple[Annotated[int | str, BeforeValidator(_episode_or_run)], ...]
EpisodesOrFile = Annotated[
    Annotated[Episodes, Tag("<list>")] | Annotated[str, Tag("<file>")],
    Discriminator(lambda given: "<file>" if isinstance(given, str) else "<list>"),
]
EmbodimentOrName = Annotated[
    Annotated[Embodiment, Tag("<inline>")] | Annotated[str, Tag("<name>")],
    Discriminator(lambda given: "<name>" if isinstance(given, str) else "<inline>"),
]


KeepRanges = dict[int | str, tuple[tuple[NonNegativeInt, NonNegativeInt], ...]]


class ArrayFiles(Section):
    """Annotations in a file for each episode."""

    files: Annotated[str, Field(min_length=1)]
    """A template for .npy or .npz files, with `{stem}`, `{path}` or `{episode}`."""
    column: str | None = None
    """What to call the array, or which one of an .npz file to take; by default all, under their own names."""


class Balance(Section):
    """Even out a dataset's tasks."""

    by: str = "task"
    """`task`, or a field of its episodes."""
    power: Fraction = 0.5
    """A task's share follows its rows to this power. With 0, all are alike."""


class OwnCanvas(Section):
    """A dataset's own canvas, which needs `batching: by_shape`."""

    height: Annotated[int, Field(ge=2, le=limits.CANVAS_SIDE)]
    """In pixels."""
    width: Annotated[int, Field(ge=2, le=limits.CANVAS_SIDE)]
    """Likewise."""


class OwnWindow(Section):
    """A dataset's own length of window, which needs `batching: by_shape`."""

    blocks: PositiveInt
    """In place of `window.blocks`."""


class DatasetEntry(Section):
    """One dataset, or a group of them."""

    path: Annotated[str, Field(min_length=1)]
    """A folder, a file such as a list of clips, or a glob. It may be an address, such as s3:// or hf://."""
    exclude_paths: tuple[str, ...] = ()
    """Leave out the matches of the glob whose path ends in one of these names or patterns."""
    name: str | None = None
    """For logs and files; by default the folder's name."""
    revision: str | None = None
    """Of a hub dataset: a tag, branch or commit. By default the newest format tag, such as v3.0."""
    stream: bool = False
    """Read a hub dataset's byte ranges as they are needed, in place of downloading its files at set-up."""
    format: str | None = None
    """`lerobot`, `videos`, `hdf5`, `rlds`, `zarr` or a plug-in; by default recognised from the files."""
    fps: PositiveFloat | None = None
    """Rows a second, where the files do not say."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings that belong to the format."""
    embodiment: EmbodimentOrName | None = None
    """A built-in name, a file, or the recipe itself. By default inferred."""
    embodiment_id: EmbodimentId | None = None
    """Overrides the embodiment's id."""
    instance: Instance | None = None
    """Overrides the embodiment's kind of instance."""
    weight: Annotated[float, AfterValidator(_not_negative)] | None = None
    """Its share of the samples, relative to the others; by default 1."""
    schedule: Annotated[dict[NonNegativeInt, NonNegativeFloat], Field(min_length=1)] | None = None
    """In place of `weight`: the weight at given sample positions, linear between them and level outside."""
    episodes: EpisodesOrFile | None = None
    """Use only these: numbers, 'START:STOP' runs and names such as clips/a.mp4, or a file of them."""
    exclude_episodes: EpisodesOrFile = ()
    """Leave these out. The name of a file may hold a pattern, such as bad/*.yaml."""
    where: Where = Field(default_factory=dict)
    """Use only the episodes whose metadata, `task` and `length` meet these conditions."""
    annotations: tuple[str | ArrayFiles, ...] = ()
    """Further columns: parquet files, arrays for each episode, or folders from `cotrain precompute actions`."""
    tiled: bool = False
    """Its one video is already a canvas of the embodiment's views, as a generated one is."""
    keep_ranges: KeepRanges | str | None = None
    """By episode, the `[start, stop]` of the rows at which windows may start; or a JSON file of that."""
    where_rows: Where = Field(default_factory=dict)
    """Start windows only at the rows whose columns meet these conditions."""
    balance: Balance | None = None
    skip_idle: SkipIdleOrSwitch = None
    """Start no window where the robot then stands still."""
    paraphrases: dict[str, tuple[str, ...]] | str | None = None
    """By instruction, other wordings for training to draw from; or a YAML or JSON file of them."""
    extra_columns: dict[str, str] = Field(default_factory=dict)
    """For a name in `extras`, this dataset's column, where it is called something else."""
    validation_episodes: EpisodesOrFile | None = None
    """Hold these out, in place of `validation.fraction`."""
    train_on_splits: tuple[str, ...] = ()
    """Train on these of the test and validation splits that the dataset declares, which are otherwise held out."""
    trust_video_times: bool = False
    """Use a shared video although its frames do not add up to its episodes' rows."""
    video: OwnCanvas | None = None
    window: OwnWindow | None = None
    rate: PositiveFloat | Literal["native"] | None = None
    """Overrides `window.rate`."""
    frame_stride: Count | None = None
    """In place of `rate`: its own rows from one frame to the next. Its actions cover the same time as its frames."""
    resample_deltas: bool = False
    """Allow a target rate although actions hold deltas or velocities. Rows are picked, not summed or scaled."""
    statistics: str | Literal[False] | None = None
    """Overrides `statistics.file`. With false, this dataset's are computed."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.weight is not None and self.schedule is not None:
            raise ValueError("`weight` and `schedule` both set the share; keep one")
        if self.rate is not None and self.frame_stride is not None:
            raise ValueError("`rate` and `frame_stride` both set how fast a window goes; keep one")
        if self.name in ("", ".", ".."):
            raise ValueError(f"{self.name!r} cannot name the dataset's files; choose another `name`")
        if self.revision is not None and not self.path.startswith("hf://"):
            raise ValueError("`revision` is for a hub dataset; remove it, or use `path: hf://owner/name`")
        if self.stream and not self.path.startswith("hf://"):
            raise ValueError("`stream` is for a hub dataset, as a bucket is always streamed; remove it")
        return self


class Validation(Section):
    """Which episodes are held out, and how much of them is evaluated."""

    fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each dataset's episodes that is held out."""
    max_windows: PositiveInt = 256
    """The most windows in one loader; more are thinned evenly."""
    spread: bool = False
    """Hold out other episode numbers in each dataset, so that `fraction` is met over many small ones."""
    loaders: Literal["dataset", "entry"] = "dataset"
    """One loader for each dataset, or one for each entry of the recipe, with all the datasets of its glob."""


class StatisticsSettings(Section):
    """Where the normaliser's numbers come from."""

    share: Literal["embodiment", "dataset"] = "embodiment"
    """Whether the datasets of an embodiment pool their statistics, or each has its own."""
    per_horizon: bool = False
    """Keep the statistics of relative actions apart for each step of a block."""
    file: str | None = None
    """Pin them to a file from `cotrain stats -o`, a saved processor or a checkpoint."""
    allow_mismatch: bool = False
    """Train although pooled or pinned statistics seem not to describe a dataset."""
    memory_mb: PositiveFloat = 512
    """Quantiles are exact while the values fit in this."""


class Precomputed(Section):
    """Stores that `cotrain precompute` has made, each a folder or an address."""

    text: str | None = None
    """Batches gain `text_embedding` and `text_negative_embedding`."""
    latents: str | None = None
    """Training draws from the stored windows, and batches have `latents` in place of `images`."""
    text_encoder: str | None = None
    """The encoder that the store of text must come from: a hub name, a folder or module:callable."""
    latents_encoder: str | None = None
    """Likewise for the store of latents."""


class OnError(Section):
    """How much bad data, and how long an outage, a run puts up with."""

    max_skip_fraction: Fraction = 0.01
    """The share of a dataset's episodes that may prove bad; 0 makes the first bad sample an error."""
    retry_seconds: NonNegativeFloat = 120
    """How long one read is tried again while the storage fails, before that ends the run."""


def _entry_or_path(given: Any) -> Any:
    return {"path": given} if isinstance(given, str) else given


class Mixture(SampleFormat):
    """Datasets, their shares, and the batches made of them."""

    version: Literal[1] = 1
    """The recipe format."""
    datasets: Annotated[
        tuple[Annotated[DatasetEntry, BeforeValidator(_entry_or_path, json_schema_input_type=DatasetEntry | str)], ...],
        Field(min_length=1),
    ]
    """A list of entries, or of paths."""
    size_temperature: Annotated[float, Field(ge=0.01)] | None = None
    """Weigh datasets by steps ** (1 / temperature), in place of explicit weights. 1 is by size."""
    tokenizer: str | None = "google/umt5-xxl"
    """A hub name, or a folder that holds a tokenizer.json. With null, batches have strings and no token ids."""
    fine_tune_from: Annotated[str, Field(min_length=1)] | None = None
    """A checkpoint or a saved processor, whose sample format, tokenizer, ids and statistics this run takes."""
    extras: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Columns to pass through with each step of the window; and `raw_state` and `fps`."""
    batch_size: Count | None = None
    """For each rank; by default 1."""
    global_batch_size: Count | None = None
    """In place of `batch_size`: over all ranks."""
    batching: Literal["mixed", "by_shape"] = "mixed"
    """With `by_shape`, a batch holds one canvas and one number of real blocks, the same on every rank."""
    batches_per_epoch: Annotated[int, Field(gt=0, le=limits.EPOCH_BATCHES)] = 1000
    """The stream is endless; this only cuts it into epochs."""
    passes_per_epoch: Annotated[float, Field(gt=0, le=limits.EPOCH_PASSES)] | None = None
    """In place of `batches_per_epoch`: an epoch has this many samples for each step of the datasets."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 42
    """Decides the order and every random draw."""
    num_workers: Literal["auto"] | Annotated[int, Field(ge=0, le=1024)] = "auto"
    """Worker processes for each rank; 0 loads in the training thread. Never changes the stream."""
    frame_cache_mb: Literal["auto"] | NonNegativeFloat = "auto"
    """For keeping decoded frames, on each rank; `auto` is a quarter of its memory. Never changes the stream."""
    pin_memory: Literal["auto"] | bool = "auto"
    """`auto` pins batches when training on CUDA."""
    has_real_action_as_column: bool = False
    """Shape `has_real_action` as [B, 1], which DreamZero's unmodified loss needs above batch size 1."""
    validation: Validation = Validation()
    statistics: StatisticsSettings = StatisticsSettings()
    precomputed: Precomputed = Precomputed()
    shared_cache: Annotated[str, Field(min_length=1)] | None = None
    """A folder or a bucket's address, where the index and the statistics are kept for every machine and later run."""
    on_error: OnError = OnError()
    allow_changed_resume: bool = False
    """Go on from a checkpoint although the recipe or a dataset has changed."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.batch_size is not None and self.global_batch_size is not None:
            raise ValueError("`batch_size` and `global_batch_size` both set the batch; keep one")
        if self.passes_per_epoch is not None and "batches_per_epoch" in self.model_fields_set:
            raise ValueError("`batches_per_epoch` and `passes_per_epoch` both set the epoch; keep one")
        weighted = [entry.path for entry in self.datasets if entry.weight is not None or entry.schedule is not None]
        if weighted and self.size_temperature is not None:
            raise ValueError(f"`size_temperature` sets every share, but {weighted[0]} has its own weight; keep one")
        shaped = [entry.path for entry in self.datasets if entry.video or entry.window]
        if shaped and self.batching == "mixed":
            raise ValueError(f"{shaped[0]} has its own `video` or `window`; set `batching: by_shape`")
        if self.window.offsets and self.batching == "by_shape":
            raise ValueError("`batching: by_shape` goes by blocks; remove it, or `window.offsets`")
        if self.tokenizer is None and self.precomputed.text:
            raise ValueError("`precomputed.text` needs a `tokenizer`")
        self.rank_batch_size(world_size=self.global_batch_size or 1)
        return self

    def rank_batch_size(self, world_size: int) -> int:
        """Samples in one rank's batch."""
        if self.global_batch_size is not None and self.global_batch_size % world_size:
            raise CotrainError(
                f"global_batch_size {self.global_batch_size} cannot be shared evenly among {world_size} ranks.",
                "Use a multiple of the number of ranks.",
            )
        size = self.global_batch_size // world_size if self.global_batch_size else self.batch_size or 1
        forms = [self, *(self.for_entry(entry) for entry in self.datasets if entry.video or entry.window)]
        size_bytes = size * max(
            math.prod(one.video.shape(one.window.frames + one.window.context_frames, 1)) for one in forms
        )
        if size_bytes > limits.BATCH_BYTES:
            raise CotrainError(
                f"A batch of {size} would hold {size_bytes >> 30} GiB of images, past the limit of "
                f"{limits.BATCH_BYTES >> 30} GiB.",
                "Lower the batch size, `video` or `window`.",
            )
        return size

    def for_entry(self, entry: DatasetEntry) -> Self:
        """With the entry's own canvas and blocks."""
        recipe = self.with_changes(video=self.video.with_changes(**dict(entry.video))) if entry.video else self
        if entry.window is None:
            return recipe
        least = self.window.min_blocks and min(self.window.min_blocks, entry.window.blocks)
        keys = dict(self.window) | {"blocks": entry.window.blocks, "min_blocks": least}
        return recipe.with_changes(window=Window.parse(keys, f"{entry.path}: window"))

    def samples_per_batch(self, world_size: int) -> int:
        """Over all ranks."""
        return self.global_batch_size or self.rank_batch_size(world_size) * world_size

    @property
    def without_stores(self) -> Self:
        return self.with_changes(precomputed=Precomputed())

    @property
    def sample_format(self) -> SampleFormat:
        return SampleFormat(**{key: getattr(self, key) for key in SampleFormat.model_fields})
