"""An embodiment as it was found in one dataset: every name resolved, nothing left to look up."""

import unicodedata
import zlib
from collections.abc import Collection

from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.pieces import Piece
from cotrain.recipe.section import Section

_FREE_IDS = range(64, 1024)  # above DreamZero's own


class Robot(Section):
    embodiment: Embodiment
    """With its id, views and prompt given, and each part's width, rotation and absoluteness."""
    cameras: tuple[str | None, ...]
    """Each view's key in the dataset; None for an optional view that it lacks."""
    instructions: tuple[str, ...]
    state: dict[str, tuple[Piece, ...]]
    action: dict[str, tuple[Piece, ...]]
    column_widths: dict[str, int]
    """Of the columns that the parts come from, in the dataset's order."""
    steps_per_second: float
    """The rate of the actions in a sample."""
    bgr_cameras: tuple[str, ...] = ()
    """Those of `cameras` whose arrays have blue first, in the dataset and so in an observation."""


def stable_id(identity: str, taken: Collection[int] = ()) -> int:
    """An embodiment id that depends on `identity` alone, unless that one is taken."""
    first = zlib.crc32(unicodedata.normalize("NFC", identity).encode(errors="replace"))
    candidates = (_FREE_IDS[(first + step) % len(_FREE_IDS)] for step in range(len(_FREE_IDS)))
    return next((number for number in candidates if number not in taken), max([_FREE_IDS.stop, *taken]) + 1)
