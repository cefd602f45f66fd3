"""What is known of public datasets and is not in their files. It only ever goes into a message."""

from functools import cache

import yaml

from cotrain.recipe.loading import CONFIGS
from cotrain.recipe.section import Section


class Published(Section):
    fps: float | None = None
    bgr: tuple[str, ...] = ()  # cameras


@cache
def published(dataset: str) -> Published:
    known = yaml.safe_load((CONFIGS / "rlds" / "published.yaml").read_bytes())
    return Published(**known.get(dataset.removesuffix("_converted_externally_to_rlds"), {}))
