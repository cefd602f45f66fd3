"""The last step, from the robot's units to the model's range and back, and the codec that ends in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, listing
from cotrain.recipe.embodiment import Embodiment, Normalization
from cotrain.recipe.sample_format import SampleFormat
from cotrain.steps.base import Chain
from cotrain.steps.space import KINDS, ByPart, Kind, Masked, Motion, PartKey, Parts, Space

PartStatistics = Mapping[str, np.ndarray]  # by name, such as q01: float64 [width], or [H, width] for each step
Statistics = ByPart[PartStatistics]

# The extremes of an action dimension that moves although its other statistics make it a constant; else equal.
RARE_RANGE = ("rare_min", "rare_max")
# What `full_reach` takes for q01 and q99. They are statistics, so that a model keeps the scale that it was trained on.
REACH = ("reach_min", "reach_max")

_EPSILON = 1e-6
_LIMITS = {"q99": 1.0, "min_max": 1.0, "z_score": 5.0}
_NEEDS = {
    "q99": ("q01", "q99"),
    "q01_q99": ("q01", "q99"),
    "min_max": ("min", "max"),
    "unit": ("min", "max"),
    "scale": ("min", "max"),
    "mean_std": ("mean", "std"),
    "z_score": ("mean", "std"),
}


class _Line(NamedTuple):
    """Forward is (x - origin) * gain + shift. The inverse is (y - shift) * span + base, to suit constants."""

    origin: np.ndarray | float = 0.0
    gain: np.ndarray | float = 1.0
    shift: np.ndarray | float = 0.0
    span: np.ndarray | float = 1.0
    base: np.ndarray | float = 0.0
    floor: np.ndarray | float = -np.inf  # of the inverse
    ceiling: np.ndarray | float = np.inf


@dataclass(frozen=True)
class Normalizer:
    """For the concatenated parts of the state, or of the action."""

    line: _Line  # each float64 [H or 1, width]
    limits: np.ndarray  # float64 [width]: where it clamps, either way
    binary: np.ndarray  # bool [width]
    real: np.ndarray  # bool [width]

    @classmethod
    def bind(cls, kind: Kind, space: Space, modes: Normalization, statistics: Statistics, block_steps: int) -> Self:
        lines, chosen = [], dimension_modes(space, modes)[kind]
        rows = (1, block_steps) if kind == "action" else (1,)
        for name, part in space[kind].items():
            measured, part_name = statistics[kind].get(name, {}), f"{kind} part {name!r}"
            for index, (dimension, mode) in enumerate(zip(part.dimensions, chosen[name], strict=True)):
                if mode not in _NEEDS or not dimension.real:
                    lines.append(_Line())
                elif dimension.bounds:
                    lines.append(_line(mode, *(_from_bounds(dimension.bounds, key) for key in _NEEDS[mode])))
                else:
                    keys = REACH if mode == "q99" and REACH[0] in measured else _NEEDS[mode]
                    needed = (_statistic(measured, key, part_name, part.width, rows) for key in keys)
                    line = _line(mode, *(values[:, index] for values in needed))
                    if RARE_RANGE[0] in measured:
                        ends = (_statistic(measured, key, part_name, part.width, rows) for key in RARE_RANGE)
                        line = _widened(line, mode, *(values[:, index] for values in ends))
                    lines.append(line)
        flat_modes = np.array([mode for name in space[kind] for mode in chosen[name]])
        real = np.array([dimension.real for dimension in space.dimensions(kind)])
        fields = (
            np.stack(np.broadcast_arrays(*map(np.atleast_1d, field)), axis=-1) for field in zip(*lines, strict=True)
        )
        limits = np.array([_LIMITS.get(mode, np.inf) for mode in flat_modes])
        return cls(_Line(*fields), limits, flat_modes == "binary", real)

    def unclamped(self, values: np.ndarray) -> np.ndarray:
        """[..., H, width], or a state [N, width]."""
        origin, gain, shift = self._for(values, self.line[:3])
        result = (values - origin) * gain + shift
        return (np.where(self.binary, values > 0.5, result) if self._has_binary else result) * self.real

    def forward(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(self.unclamped(values), -self.limits), self.limits)

    @cached_property
    def _has_binary(self) -> bool:
        return bool(self.binary.any())

    def clamps(self, values: np.ndarray) -> np.ndarray:
        """bool, like `values`: where `forward` loses the value."""
        return np.abs(self.unclamped(values)) > self.limits + _EPSILON

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """Not clamped, as DreamZero's server does not clamp; but a dimension that rarely moves stays in its range."""
        shift, span, base, floor, ceiling = self._for(values, self.line[2:])
        return np.where(self.binary, values > 0.5, np.clip((values - shift) * span + base, floor, ceiling))

    @staticmethod
    def _for(values: np.ndarray, fields: Sequence[Any]) -> list[np.ndarray]:
        """A block shorter than the horizon takes its first steps."""
        return [field[: max(values.shape[-2], 1)] for field in fields]


def dimension_modes(space: Space, modes: Normalization) -> ByPart[tuple[str, ...]]:
    """The mode of every dimension."""
    result: dict[str, dict[str, tuple[str, ...]]] = {}
    for kind in KINDS:
        given = getattr(modes, kind)
        if unknown := given.keys() - space[kind].keys():
            raise CotrainError(
                f"normalize.{kind} names {listing(sorted(unknown))}, but after the steps the parts are: "
                f"{listing(space[kind])}.",
                "Use those names.",
            )
        result[kind] = {}
        for name, part in space[kind].items():
            mode = given.get(name, modes.default)
            result[kind][name] = each = (mode,) * part.width if isinstance(mode, str) else mode
            if len(each) != part.width:
                raise CotrainError(
                    f"normalize.{kind}.{name} lists {len(each)} modes.", f"List {part.width}, or give one."
                )
    return ByPart(**result)


def measured_parts(space: Space, modes: Normalization) -> list[PartKey]:
    """Those whose modes need statistics."""
    chosen = dimension_modes(space, modes)
    return [(kind, name) for kind in KINDS for name, each in chosen[kind].items() if _NEEDS.keys() & each]


def quantiles_in_effect(part: PartStatistics) -> dict[str, np.ndarray]:
    """The q01 and q99 with which the plain formula of `q99` gives our numbers."""
    low, high = (part[key] for key in (REACH if REACH[0] in part else _NEEDS["q99"]))
    if RARE_RANGE[0] in part:
        line = _widened(_line("q99", low, high), "q99", *(part[key] for key in RARE_RANGE))
        low, high = (
            np.where(low == high, (end - line.shift) * line.span + line.base, old)
            for end, old in ((-1, low), (1, high))
        )
    return {"q01": low, "q99": high}


def _from_bounds(bounds: tuple[float, float], key: str) -> np.ndarray:
    """The statistic of values that lie at both bounds equally often."""
    low, high = bounds
    statistics = {"min": low, "q01": low, "max": high, "q99": high, "mean": (low + high) / 2, "std": (high - low) / 2}
    return np.array([statistics[key]])


def _statistic(statistics: PartStatistics, key: str, part_name: str, width: int, rows: tuple[int, ...]) -> np.ndarray:
    if key not in statistics:
        raise CotrainError(f"the statistics have no {key} for the {part_name}.", "Compute them with `cotrain stats`.")
    values = np.atleast_2d(statistics[key])
    if values.shape not in [(count, width) for count in rows] or not np.isfinite(values).all():
        raise CotrainError(
            f"the statistic {key} of the {part_name} has shape {list(np.shape(statistics[key]))} and must be "
            f"{width} finite numbers{(f', or {rows[-1]} rows of them' if len(rows) > 1 else '')}.",
            "Compute it with `cotrain stats`.",
        )
    return values


def _line(mode: str, low: np.ndarray, high: np.ndarray) -> _Line:
    """`low` and `high` are the two statistics that the mode needs."""
    if mode == "mean_std":
        return _Line(np.where(high == 0, 0, low), _reciprocal(high, of_zero=1), 0.0, high, low)
    if mode == "z_score":
        return _Line(low, 1 / (high + 1e-8), 0.0, high + 1e-8, low)
    if mode == "scale":
        largest = np.maximum(np.abs(low), np.abs(high))
        return _Line(gain=_reciprocal(largest, of_zero=0), span=largest)
    if mode == "unit":
        return _Line(low, 1 / (high - low + _EPSILON), 0.0, high - low + _EPSILON, low)
    half = (high - low + (_EPSILON if mode == "q01_q99" else 0)) / 2
    constant = half == 0  # q99 keeps such a value, and min_max makes it 0
    gain = _reciprocal(half, of_zero=1 if mode == "q99" else 0)
    return _Line(np.where(constant, 0, low), gain, np.where(constant, 0, -1.0), half, low)


def _widened(line: _Line, mode: str, low: np.ndarray, high: np.ndarray) -> _Line:
    """Where `line` decodes to a constant and the values range from `low` to `high`, one that loses none of them.

    The resting value keeps its normalised number where that leaves room, as a model may have been trained on it.
    """
    rest, is_rare = line.base, (line.span == 0) & (low < high)
    code = (rest - line.origin) * line.gain + line.shift
    gain: np.ndarray | float = 1.0
    with np.errstate(all="ignore"):
        if mode != "mean_std":
            code = np.clip(code, -1, 1)
            above, below = np.where(high > rest, high - rest, np.nan), np.where(low < rest, rest - low, np.nan)
            gain = np.fmin((1 - code) / above, (1 + code) / below)
            passes_through = (mode == "q99") & (code == rest) & (gain >= 1)
            is_cramped = ~passes_through & (gain * (high - low) < 0.5)
            gain = np.where(passes_through, 1, np.where(is_cramped, 2 / (high - low), gain))
            rest, code = np.where(is_cramped, low, rest), np.where(is_cramped, -1, code)
        is_x = (gain == 1) & (code == rest)  # then to the last bit
        rest, code = np.where(is_x, 0, rest), np.where(is_x, 0, code)
        wide = _Line(rest, gain, code, 1 / gain, rest, low, high)
    return _Line(*(np.where(is_rare, new, old) for new, old in zip(wide, line, strict=True)))


def _reciprocal(values: np.ndarray, *, of_zero: float) -> np.ndarray:
    return np.divide(1, values, out=np.full(values.shape, float(of_zero)), where=values != 0)


@dataclass(frozen=True)
class MotionCodec:
    chain: Chain
    normalizers: dict[Kind, Normalizer]  # none for an absent state or action
    has_gaps: bool  # whether NaN is a value that is masked
    places: dict[Kind, np.ndarray]  # int64 [width]: of each dimension in the model's vector, where the recipe sets them

    @classmethod
    def bind(cls, embodiment: Embodiment, statistics: Statistics, form: SampleFormat) -> Self:
        chain, modes, block_steps = Chain.bind(embodiment), embodiment.normalize, form.window.block_steps
        kinds = [kind for kind in KINDS if chain.output[kind]]
        normalizers = {kind: Normalizer.bind(kind, chain.output, modes, statistics, block_steps) for kind in kinds}
        places = {kind: places_in(form, chain.output, kind) for kind in kinds if getattr(form, f"{kind}_space")}
        return cls(chain, normalizers, embodiment.has_gaps, places)

    @cached_property
    def action_places(self) -> np.ndarray:
        return self.places.get("action", np.arange(len(self.chain.output.dimensions("action"))))

    def encode(self, motion: Motion, real_steps: np.ndarray) -> tuple[Masked, Masked]:
        """State [K, width] and action [K * H, width]. `real_steps` is bool [K, H]."""
        motion = self.chain.forward(motion)
        return self._masked("state", motion.state, real_steps[:, 0]), self._masked("action", motion.action, real_steps)

    def encode_state(self, state: Parts, blocks: int) -> Masked:
        return self._masked("state", self.chain.final_state(state, blocks), np.ones(blocks, bool))

    def without_masked(self, action: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """NaN where a batch's mask says that a robot with gaps has no value, so that nothing is made of it."""
        return np.where(mask, action, np.nan) if self.has_gaps and mask.shape == action.shape else action

    def decode(self, action: np.ndarray, state: Parts, origin: Parts) -> dict[str, np.ndarray]:
        """Normalised and padded [N, H, any] to the robot's parts. `state` and `origin` are raw, as in a `Motion`."""
        values = self.normalizers["action"].inverse(action[..., self.action_places])
        return self.chain.inverse(self.chain.output.split("action", values), state, origin)

    def _masked(self, kind: Kind, parts: Parts, real_rows: np.ndarray) -> Masked:
        if kind not in self.normalizers:
            return Masked.absent(real_rows.size)
        normalizer = self.normalizers[kind]
        joined, mask = self.chain.output.join(kind, parts), real_rows.reshape(-1, 1) & normalizer.real
        values = normalizer.forward(joined).reshape(real_rows.size, -1)
        if self.has_gaps:
            is_known = ~np.isnan(joined).reshape(values.shape)
            values, mask = np.where(is_known, values, 0), mask & is_known
        return Masked(values, mask).placed(self.places[kind]) if kind in self.places else Masked(values, mask)


def places_in(form: SampleFormat, space: Space, kind: Kind) -> np.ndarray:
    return space.places(kind, getattr(form, f"{kind}_space"), getattr(form, f"max_{kind}_dim"))
