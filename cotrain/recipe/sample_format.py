"""The keys that decide what a sample looks like: its window, its canvas and its text."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cotrain import limits
from cotrain.recipe.embodiment import Fraction
from cotrain.recipe.section import Section

Count = Annotated[int, Field(ge=1, le=1_000_000)]
StepsBefore = Annotated[int, Field(ge=-1_000_000, lt=0)]
EmbodimentId = Annotated[int, Field(ge=0, lt=2**31)]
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
