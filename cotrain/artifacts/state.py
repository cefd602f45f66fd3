"""The stored state of a stream, which is also the data module's: plain values, with a version."""

import base64
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, get_args

from cotrain.artifacts.versions import check_version
from cotrain.errors import CotrainError, brief
from cotrain.recipe.mixture import Order

STATE_KEY = "cotrain.data_module"
STATE_FILE = "cotrain_state.json"  # a stream's state_dict, in a checkpoint that is a folder
_VERSION = 2


@dataclass(frozen=True)
class Bookmark:
    """Where a stream stands, and which stream it is."""

    position: int
    order: Order
    lanes: int
    fingerprint: Mapping[str, str]

    def stored(self) -> dict[str, Any]:
        return {"format": STATE_KEY, "version": _VERSION, **vars(self), "fingerprint": dict(self.fingerprint)}

    @classmethod
    def read(cls, state: Mapping[str, Any], origin: str) -> Self:
        state = migrated(state, origin)
        position, lanes, saved = state.get("position"), state.get("lanes"), state.get("fingerprint")
        if not (
            isinstance(position, int)
            and position >= 0
            and isinstance(lanes, int)
            and lanes > 0
            and isinstance(saved, dict)
        ):
            raise CotrainError(f"{origin} lacks its position, lanes or fingerprint.", "Use another checkpoint.")
        return cls(position, state["order"], lanes, saved)


def saved_commits(state: Mapping[str, Any]) -> dict[str, str]:
    """By hub address. A state of the first release has none."""
    commits = state.get("commits", {}) if isinstance(state, Mapping) else {}
    if not isinstance(commits, Mapping) or not all(re.fullmatch("[0-9a-f]{40}", str(one)) for one in commits.values()):
        raise CotrainError(f"The saved state has the commits {brief(commits)}.", "Use another checkpoint.")
    return dict(commits)


def migrated(state: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """A state of any version, in the newest."""
    check_version(state, STATE_KEY, origin, _VERSION)
    if state["version"] == 1:  # it knew one order, and ignored a video's rotation metadata
        return {**state, "version": _VERSION, "order": "visits", "upright": False}
    if state.get("order") not in get_args(Order):
        raise CotrainError(
            f"{origin}: has the order {state.get('order')!r}, which this cotrain does not know.",
            "Upgrade cotrain, or use another checkpoint.",
        )
    return dict(state)


@lru_cache(maxsize=1)
def pack_text(text: bytes) -> str:
    """For a tokenizer inside a checkpoint: UMT5's 17 MB become 6."""
    return base64.b64encode(zlib.compress(text)).decode()


def unpack_text(packed: str) -> str:
    return zlib.decompress(base64.b64decode(packed)).decode()
