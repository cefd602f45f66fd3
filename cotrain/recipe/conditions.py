"""Conditions on an episode's field or a row's value, and what meets them."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, ConfigDict, model_validator

from cotrain.errors import CotrainError
from cotrain.recipe.section import Section

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}  # as a list of clips may spell them

Value = bool | int | float | str


def _listed(given: Any) -> Any:
    return given if given is None or isinstance(given, list | tuple) else [given]


Values = Annotated[
    tuple[Value, ...] | None, BeforeValidator(_listed, json_schema_input_type=list[Value] | Value | None)
]


class Condition(Section):
    """What a field of an episode, or a value in a row, must be. Every key that is given must hold."""

    model_config = ConfigDict(coerce_numbers_to_str=False)

    one_of: Values = None
    """Values, of which it must equal one. A bare value or list stands for this key."""
    none_of: Values = None
    """Values that it must not equal."""
    min: float | None = None
    """The least number, which is included."""
    max: float | None = None
    """The greatest number, which is included."""
    contains: Values = None
    """Text that it must hold, in any letter case; of a list, any one."""
    lacks: Values = None
    """Text that it must not hold, in any letter case; of a list, none."""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if all(value is None for _, value in self):
            raise ValueError("give a value, a list of values, or keys such as `min` and `contains`")
        return self


def _condition(given: Any) -> Any:
    return given if isinstance(given, dict | Condition) else {"one_of": given}


Where = dict[
    str, Annotated[Condition, BeforeValidator(_condition, json_schema_input_type=Condition | list[Value] | Value)]
]


def meets(name: str, condition: Condition, value: Any) -> bool:
    """A list meets `none_of` and `lacks` if all its items do, and the rest if any does. No value is an empty list."""
    items = [item for item in (value if isinstance(value, list | tuple) else [value]) if item not in (None, "")]

    def any_equals(wanted: Sequence[Value]) -> bool:
        return any(_equals(item, one) for item in items for one in wanted)

    def any_holds(wanted: Sequence[Value]) -> bool:
        return any(_folded(one) in _folded(item) for item in items for one in wanted)

    if condition.min is not None or condition.max is not None:
        numbers = [number for item in items if (number := _number(item)) is not None]
        if len(numbers) < len(items):
            raise CotrainError(
                f"{name!r} has a `min` or `max` to meet, but one is {value!r:.60}.",
                "Use `one_of` or `contains` for text.",
            )
        least, most = (
            (-np.inf if condition.min is None else condition.min),
            (np.inf if condition.max is None else condition.max),
        )
        if not any(least <= number <= most for number in numbers):
            return False
    return (
        (condition.one_of is None or any_equals(condition.one_of))
        and (condition.contains is None or any_holds(condition.contains))
        and not any_equals(condition.none_of or ())
        and not any_holds(condition.lacks or ())
    )


def rows_meeting(name: str, condition: Condition, values: np.ndarray) -> np.ndarray:
    """bool [...]: whether all numbers of each row of float64 [..., width] meet it. NaN is no value."""
    if condition.contains or condition.lacks:
        raise CotrainError(f"{name!r} holds numbers.", "Use `min`, `max`, `one_of` or `none_of`.")
    with np.errstate(over="ignore"):
        is_single = values.astype(np.float32) == values

        def as_stored(number: Value) -> np.ndarray:
            """Most columns are float32, whose 0.9 is not the recipe's."""
            exact = _number(number)
            return np.where(is_single, np.float32(exact), exact) if exact is not None else np.array(np.nan)

        holds = np.full(values.shape, condition.one_of is None)
        for number in condition.one_of or ():
            holds |= values == as_stored(number)
        for number in condition.none_of or ():
            holds &= values != as_stored(number)
        if condition.min is not None:
            holds &= values >= as_stored(condition.min)
        if condition.max is not None:
            holds &= values <= as_stored(condition.max)
    return np.asarray(holds.all(axis=-1))


def _equals(item: Any, wanted: Value) -> bool:
    return _folded(item) == _folded(wanted) if isinstance(wanted, str) else _number(item) == wanted


def _folded(value: object) -> str:
    return " ".join(str(value).casefold().split())


def _number(item: Any) -> float | None:
    try:
        return float(_TRUTHS.get(_folded(item), item))
    except (TypeError, ValueError):
        return None
