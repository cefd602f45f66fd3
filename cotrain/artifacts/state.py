"""The stored forms of a processor and of a stream's state: plain values, each with a version."""

import base64
import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
from pydantic import field_validator

from cotrain.errors import CotrainError, brief
from cotrain.recipe.embodiment import Robot
from cotrain.recipe.sample_format import SampleFormat
from cotrain.recipe.section import Section
from cotrain.steps.normalize import Statistics
from cotrain.steps.space import ByPart

PROCESSOR_FILE = "processor.json"

Numbers = list[float] | list[list[float]]

STATE_KEY = "cotrain.data_module"
STATE_FILE = "cotrain_state.json"  # a stream's state_dict, in a checkpoint that is a folder
STATE_VERSION = 3


def check_version(stored: Any, kind: str, origin: object, newest: int = 1) -> None:
    """Before anything else is read, so that a newer file gets this message and not a list of unknown keys."""
    if not isinstance(stored, Mapping) or stored.get("format") != kind:
        raise CotrainError(f"{origin}: not in the format {kind!r}.", "Check that it is the right file.")
    if stored.get("version") not in range(1, newest + 1):
        raise CotrainError(
            f"{origin}: has version {stored.get('version')!r}, and this cotrain reads up to {newest}.",
            "Upgrade cotrain.",
        )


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
    gives_fps: bool = False
    masks_history: bool = False
    """Whether any robot of the mixture has masks by part."""

    @classmethod
    def read(cls, stored: Any, origin: object) -> Self:
        check_version(stored, "cotrain.processor", origin)
        return cls.parse(stored, origin)


def check_state(state: Any, origin: object) -> dict[str, Any]:
    """Every version holds its processors, tokenizer and commits alike."""
    check_version(state, STATE_KEY, origin, STATE_VERSION)
    return dict(state)


def saved_commits(state: Mapping[str, Any]) -> dict[str, str]:
    """By hub address. A state of version 1 has none."""
    commits = state.get("commits", {}) if isinstance(state, Mapping) else {}
    if not isinstance(commits, Mapping) or not all(re.fullmatch("[0-9a-f]{40}", str(one)) for one in commits.values()):
        raise CotrainError(f"The saved state has the commits {brief(commits)}.", "Use another checkpoint.")
    return dict(commits)


@lru_cache(maxsize=1)
def pack_text(text: bytes) -> str:
    """For a tokenizer inside a checkpoint: UMT5's 17 MB become 6."""
    return base64.b64encode(zlib.compress(text)).decode()


def unpack_text(packed: str) -> str:
    return zlib.decompress(base64.b64decode(packed)).decode()
