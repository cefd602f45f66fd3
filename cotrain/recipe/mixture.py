"""The mixture recipe: which datasets and episodes, in what shares, and the shape of a sample."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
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
Count = Annotated[int, Field(ge=1, le=1_000_000)]
StepsBefore = Annotated[int, Field(ge=-1_000_000, lt=0)]
EmbodimentId = Annotated[int, Field(ge=0, lt=2**31)]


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


Steps = Annotated[
    tuple[Annotated[int, Field(ge=-limits.WINDOW_STEPS, le=limits.WINDOW_STEPS)], ...],
    Field(min_length=1, max_length=limits.WINDOW_STEPS),
]


class Offsets(Section):
    """The steps that a sample shows, counted from its start. Past an episode's end they repeat it, and are masked."""

    frames: Steps = (0,)
    """Of its frames."""
    states: Steps = (0,)
    """Of its states."""
    actions: Steps = (0,)
    """Of its actions. Those from 0 on are one block, and each earlier one refers to its own state."""
    skip_first: NonNegativeInt = 0
    """No window starts in so many of an episode's first steps."""
    skip_last: NonNegativeInt = 0
    """Likewise of its last."""

    @property
    def earlier_actions(self) -> list[int]:
        return [step for step in self.actions if step < 0]


class Window(Section):
    """The stretch of an episode that one sample shows."""

    blocks: PositiveInt = 4
    """Blocks in a window. Each has one state."""
    block_steps: PositiveInt = 24
    """Actions in a block."""
    frame_stride: PositiveInt = 3
    """Steps from one frame to the next."""
    short: Literal["pad", "trim", "drop"] = "pad"
    """What becomes of an episode or instruction span too short for a window."""
    rate: PositiveFloat | None = None
    """Steps a second; by default each dataset's own fps."""
    interpolate: bool = False
    """Where a step falls between two rows, interpolate the absolute parts of state and action."""
    min_blocks: NonNegativeInt | None = None
    """A window may start wherever so many whole blocks remain, and with 0 at any action. The rest of it is masked."""
    history: Annotated[tuple[StepsBefore, ...], Field(max_length=256)] = ()
    """Steps before the start, such as [-6, -3], whose frames, states and actions the batch also holds."""
    goal: Literal["last"] | Count | tuple[Count, Count] | None = None
    """A goal frame: the last of the instruction's span, or so many steps after the start, or [least, most] steps."""
    offsets: Offsets | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_block(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("offsets") is None:
            return given
        steps = max(0, *Offsets.parse(given["offsets"], "offsets").actions) + 1
        implied = {"blocks": 1, "block_steps": steps, "frame_stride": 1, "short": "pad", "min_blocks": 0}
        if clashes := [key for key, value in implied.items() if given.get(key, value) != value] + [
            key for key in ("history", "goal") if given.get(key)
        ]:
            raise ValueError(f"`offsets` takes the place of {', '.join(clashes)}; remove those")
        return given | implied

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.block_steps % self.frame_stride:
            raise ValueError(
                f"block_steps ({self.block_steps}) must be a multiple of frame_stride ({self.frame_stride})"
            )
        if self.steps > limits.WINDOW_STEPS:
            raise ValueError(f"{self.steps} steps are past the limit of {limits.WINDOW_STEPS}; use fewer blocks")
        if (self.min_blocks or 1) > self.blocks:
            raise ValueError(f"min_blocks ({self.min_blocks}) must be at most blocks ({self.blocks})")
        if isinstance(self.goal, tuple) and self.goal[0] > self.goal[1]:
            raise ValueError(f"goal is [least, most] steps after the start; write {sorted(self.goal)}")
        return self

    @property
    def steps(self) -> int:
        return self.blocks * self.block_steps

    @property
    def frames(self) -> int:
        return len(self.offsets.frames) if self.offsets else self.steps // self.frame_stride + 1

    def frames_in(self, blocks: int) -> int:
        """Of its first blocks."""
        return self.frames - (self.blocks - blocks) * self.block_steps // self.frame_stride

    @property
    def states(self) -> int:
        return len(self.offsets.states) if self.offsets else self.blocks

    @property
    def actions(self) -> int:
        return len(self.offsets.actions) if self.offsets else self.steps

    @property
    def context_frames(self) -> int:
        """Those of the history, and the goal."""
        return len(self.history) + (self.goal is not None)


class Jitter(Section):
    """How far training changes the colours, either way. 0 turns one off."""

    brightness: Fraction = 0.3
    """How far the factor may be from 1. With 0 it is off."""
    contrast: Fraction = 0.4
    """Likewise."""
    saturation: Fraction = 0.5
    """Likewise."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.08
    """How far the hue may move, in turns of the colour wheel."""


class Video(Section):
    """The canvas."""

    height: Annotated[int, Field(ge=2, le=limits.CANVAS_SIDE)] = 352
    """Of the whole canvas, in pixels."""
    width: Annotated[int, Field(ge=2, le=limits.CANVAS_SIDE)] = 640
    """Likewise."""
    tile: bool = True
    """With false, batches have `view_images` in place of `images`, and the height and the width are one view's."""
    crop: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of each side of a view that is kept."""
    augment: bool = True
    """A random crop and colour jitter in training."""
    jitter: Jitter = Jitter()
    exterior_dropout: Fraction = 0.0
    """The probability of blacking out one exterior view in training."""

    def shape(self, frames: int, views: int) -> tuple[int, ...]:
        """Of one sample's pictures: [T, H, W, 3], or with the views apart [V, T, H, W, 3]."""
        return *(() if self.tile else (views,)), frames, self.height, self.width, 3

    @property
    def key(self) -> str:
        """Under which a batch has them."""
        return "images" if self.tile else "view_images"


class Text(Section):
    """The prompts, and their token ids."""

    default_instruction: str | None = None
    """For a sample that has none; by default DreamZero's."""
    negative_prompt: str | None = None
    """What `text_negative` holds; by default DreamZero's."""
    lowercase: bool = True
    """With false, instructions keep their case."""
    strings: bool = False
    """Batches gain `prompt` and `instruction`, which are lists of strings."""
    length: Annotated[int, Field(ge=2, le=limits.TEXT_LENGTH)] = 512
    """Token ids in a prompt, padding included."""
    empty_prob: Fraction = 0.0
    """The probability of an empty prompt in training, with no template."""
    pad_token: str | None = None
    """For a tokenizer whose padding token is not found by itself."""


class TransformEntry(Section):
    """A registered transform's name, with its settings beside it."""

    model_config = ConfigDict(extra="allow")
    transform: str


def _transform_or_name(given: Any) -> Any:
    return {"transform": given} if isinstance(given, str) else given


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


class SampleFormat(Section):
    """The settings that decide what a sample looks like. Training and serving share them."""

    max_state_dim: Annotated[int, Field(ge=1, le=limits.VECTOR_WIDTH)] = 64
    """The width to pad the state to. A wider one is an error."""
    max_action_dim: Annotated[int, Field(ge=1, le=limits.VECTOR_WIDTH)] = 32
    """Likewise for the action."""
    state_space: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """By name, the first dimension of each part that the steps give. By default parts follow one another."""
    action_space: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Likewise for the action."""
    window: Window = Window()
    video: Video = Video()
    language_dropout_prob: Fraction = 0.0
    """The probability of the default instruction in training."""
    always_use_default_instruction: bool = False
    """Ignore the datasets' instructions."""
    formalize_language: bool = False
    """Remove punctuation from instructions."""
    lapa_embodiment_id: EmbodimentId = 27
    """The `embodiment_id` of every LAPA sample."""
    dream_embodiment_id: EmbodimentId = 31
    """Likewise of every DREAM sample."""
    text: Text = Text()
    transforms: tuple[
        Annotated[TransformEntry, BeforeValidator(_transform_or_name, json_schema_input_type=TransformEntry | str)], ...
    ] = ()
    """Your own transforms, in order. Each is a name, or has its name under `transform` beside its settings."""

    @model_validator(mode="after")
    def _dropouts_fit(self) -> Self:
        if self.language_dropout_prob + self.text.empty_prob > 1 + 1e-9:
            raise ValueError("`language_dropout_prob` and `text.empty_prob` add up to more than 1; lower one")
        return self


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
