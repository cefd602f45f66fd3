"""Write a folder of clips, each with a text file beside it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cotrain.media.encoding import Encoding, write_video


def write_clips(root: Path, clips: Iterable[tuple[np.ndarray, str]], fps: float, encoding: Encoding) -> Path:
    """A clip is its frames, uint8 [T, H, W, 3], and its caption."""
    for number, (frames, caption) in enumerate(clips):
        write_video(root / f"{number}.mp4", frames, fps, encoding)
        (root / f"{number}.txt").write_text(f"{caption}\n", encoding="utf-8")
    return root
