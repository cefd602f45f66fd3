"""The base of every recipe model, and its errors in plain words."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from cotrain.errors import CotrainError, listing, nearest


class Section(BaseModel):
    """A frozen model that refuses unknown keys and names the nearest valid one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config.get("extra") == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    hint = f"did you mean {nearest(str(key), cls.model_fields)!r}?"
                    raise ValueError(f"unknown key {key!r}; {hint} Valid keys: {listing(cls.model_fields)}")
        return given

    @classmethod
    def parse(cls, given: Any, origin: object) -> Self:
        """Validate, turning any failure into one message that starts with `origin`."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise CotrainError(f"{origin}: {explain(error)}") from None
        except CotrainError as error:
            raise error.within(origin) from None

    def with_changes(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def explain(error: ValidationError, most: int = 8) -> str:
    """A line for each problem, starting with its dotted key."""
    # A list whose only item is wrong is also reported as too short, which would mislead.
    problems = [problem for problem in error.errors() if problem["type"] != "too_short"] or error.errors()
    lines = list(dict.fromkeys(_explain_one(problem) for problem in problems))
    rest = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n  ".join([*lines[:most], *rest])


def _explain_one(problem: ErrorDetails) -> str:
    # Pydantic puts the branch of a union into the key; users did not write that.
    branches = ("str", "int", "float", "bool", "constrained-int", "constrained-str")
    keys = [str(key) for key in problem["loc"] if key not in branches and not set(str(key)) & set("[<")]
    where = f"{'.'.join(keys)}: " if keys else ""
    if problem["type"] == "missing":
        return f"{where}this key is required; add it"
    if problem["type"] == "value_error":
        return where + problem["msg"].removeprefix("Value error, ")
    return f"{where}{problem['msg'].replace('Input should', 'should')}, but is {repr(problem['input'])[:80]}"


def plain(value: Any) -> Any:
    """Dicts, lists and scalars, from models, paths, arrays and the containers of Hydra or jsonargparse."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value
