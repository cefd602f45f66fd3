"""What is known of public datasets and is not in their files. It only ever goes into a message."""

from functools import cache
from pathlib import Path

import yaml

from cotrain.recipe.section import Section


class Published(Section):
    fps: float | None = None
    bgr: tuple[str, ...] = ()  # cameras


@cache
def published(dataset: str) -> Published:
    known = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return Published(**known.get(dataset.removesuffix("_converted_externally_to_rlds"), {}))
