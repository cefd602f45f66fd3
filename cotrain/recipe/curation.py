"""The recipe keys that choose among a dataset's episodes and starts. They are data: nothing is evaluated as code."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from cotrain.recipe.section import Section

Value = bool | int | float | str


def _listed(given: Any) -> Any:
    return given if given is None or isinstance(given, list | tuple) else [given]


Values = Annotated[
    tuple[Value, ...] | None, BeforeValidator(_listed, json_schema_input_type=list[Value] | Value | None)
]


class Condition(Section):
    """What one field of an episode must be. Every key that is given must hold."""

    model_config = ConfigDict(coerce_numbers_to_str=False)

    one_of: Values = None
    none_of: Values = None
    min: float | None = None
    max: float | None = None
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
