"""What a recipe may say of an RLDS dataset, and what is known of the published ones."""

from functools import cache
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BeforeValidator, Field

from cotrain import limits
from cotrain.recipe.section import Section

_Names = Annotated[tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)]


class RldsOptions(Section):
    split: _Names = ()
    """One or several, or `all`; by default `train`, or the only one."""
    bgr: _Names | bool | None = None
    """The cameras whose red and blue are swapped, or true for all."""
    widths: dict[str, Annotated[int, Field(ge=1, le=limits.COLUMN_WIDTH)]] = Field(default_factory=dict)
    """For a feature whose size varies from step to step, the width of its column. NaN fills the rest."""
    skip_first_step: bool = False
    """Start no window at an episode's first step."""
    verify: bool | None = None
    """Check each record against its checksum while indexing, which reads every byte. By default as `index_pictures`."""
    index_pictures: bool = True
    """Find each picture's place at set-up. If false, every read walks the camera's pictures of the whole episode."""


class Published(Section):
    fps: float | None = None
    bgr: tuple[str, ...] = ()  # cameras
    first_action_is_filler: bool = False


@cache
def published(dataset: str) -> Published:
    known = yaml.safe_load(Path(__file__).with_name("published.yaml").read_bytes())
    return Published(**known.get(dataset.removesuffix("_converted_externally_to_rlds"), {}))
