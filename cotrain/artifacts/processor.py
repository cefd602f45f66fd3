"""The stored form of a processor: plain JSON, with a version."""

from typing import Literal, Self

import numpy as np
from pydantic import field_validator

from cotrain.recipe.mixture import SampleFormat
from cotrain.recipe.robot import Robot
from cotrain.recipe.section import Section
from cotrain.steps.normalizer import Statistics
from cotrain.steps.space import ByPart

PROCESSOR_FILE = "processor.json"

Numbers = list[float] | list[list[float]]


class StoredStatistics(Section):
    """By part, then by statistic."""

    state: dict[str, dict[str, Numbers]]
    action: dict[str, dict[str, Numbers]]

    @field_validator("state", "action")
    @classmethod
    def _has_even_rows(cls, parts: dict[str, dict[str, Numbers]]) -> dict[str, dict[str, Numbers]]:
        for name, part in parts.items():
            for key, values in part.items():
                if len({np.shape(row) for row in values}) > 1:
                    raise ValueError(f"the rows of {name}.{key} differ in length; compute it with `cotrain stats`")
        return parts

    @classmethod
    def of(cls, statistics: Statistics) -> Self:
        state, action = (
            {name: {key: values.tolist() for key, values in part.items()} for name, part in parts.items()}
            for parts in (statistics.state, statistics.action)
        )
        return cls(state=state, action=action)

    def arrays(self) -> Statistics:
        state, action = (
            {name: {key: np.array(values, np.float64) for key, values in part.items()} for name, part in parts.items()}
            for parts in (self.state, self.action)
        )
        return ByPart(state, action)


class SavedProcessor(Section):
    format: Literal["cotrain.processor"] = "cotrain.processor"
    version: Literal[1] = 1
    robot: Robot
    sample_format: SampleFormat
    statistics: StoredStatistics
    view_count: int
    """The width of `view_mask`: the most views in the mixture."""
