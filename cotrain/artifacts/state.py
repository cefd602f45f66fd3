"""The stored state of a stream, which is also the data module's: plain values, with a version."""

import base64
import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cotrain.artifacts.versions import check_version
from cotrain.errors import CotrainError, brief

STATE_KEY = "cotrain.data_module"
STATE_FILE = "cotrain_state.json"  # a stream's state_dict, in a checkpoint that is a folder
STATE_VERSION = 3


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
