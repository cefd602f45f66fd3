"""Samples as a contact sheet, or as a clip."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cotrain.video.encode import Encoding, write_video

_COLUMNS, _CELL_WIDTH, _CAPTION_HEIGHT, _GAP = 5, 256, 22, 4


def flags_of(sample: Mapping[str, Any]) -> list[str]:
    named = {"is_cotrain_instance": "cotrain", "is_lapa_instance": "LAPA", "is_dream_instance": "DREAM"}
    return [word for key, word in named.items() if sample[key]] + [
        "real action" if sample["has_real_action"] else "no action"
    ]


def provenance(sample: Mapping[str, Any], names: Sequence[str]) -> str:
    frames, position = sample["frame_index"], int(sample["position"])
    name, episode = names[int(sample["dataset_index"])], sample.get("episode_name") or int(sample["episode_index"])
    where = f"{name}, episode {episode}, rows {int(frames[0])} to {int(frames[-1])}"
    return where + (f", position {position}" if position >= 0 else "")


def as_canvases(sample: Mapping[str, Any]) -> dict[str, Any]:
    """With any views that are apart put side by side."""
    if "view_images" not in sample:
        return dict(sample)
    keys = {"images": "view_images", **{key: key for key in ("history_images", "goal_image") if key in sample}}
    return {**sample, **{key: np.concatenate(np.asarray(sample[apart]), axis=-2) for key, apart in keys.items()}}


def context_pictures(sample: Mapping[str, Any]) -> list[tuple[str, np.ndarray]]:
    """Each frame of the history and then the goal, with its label."""
    past = zip(sample.get("history_images", ()), sample.get("history_mask", ()), strict=False)
    pictures = [(f"history {nth}{'' if real else ' (masked)'}", picture) for nth, (picture, real) in enumerate(past)]
    pictures += [("goal", sample["goal_image"])] if "goal_image" in sample else []
    return [(label, np.asarray(picture)) for label, picture in pictures]


def contact_sheet(samples: Iterable[Mapping[str, Any]], names: Sequence[str]) -> Image.Image:
    """A captioned row for each sample, from its first frame to its last, and then its history and goal."""
    rows = [_row(as_canvases(sample), names) for sample in samples]
    sheet = Image.new("RGB", (rows[0].width, sum(row.height for row in rows)))
    for index, row in enumerate(rows):
        sheet.paste(row, (0, sum(above.height for above in rows[:index])))
    return sheet


def _row(sample: Mapping[str, Any], names: Sequence[str]) -> Image.Image:
    frames = np.asarray(sample["images"])
    height = max(1, round(frames.shape[1] * _CELL_WIDTH / frames.shape[2]))
    cells = [("", frames[frame]) for frame in np.linspace(0, len(frames) - 1, _COLUMNS).round().astype(int)]
    cells += context_pictures(sample)
    row = Image.new("RGB", (len(cells) * (_CELL_WIDTH + _GAP) + _GAP, _CAPTION_HEIGHT + height + _GAP), "white")
    caption = f"{provenance(sample, names)}  |  id {int(sample['embodiment_id'])}, {', '.join(flags_of(sample))}"
    ImageDraw.Draw(row).text((_GAP, 3), caption, "black", ImageFont.load_default(14))
    for column, (label, picture) in enumerate(cells):
        left = _GAP + column * (_CELL_WIDTH + _GAP)
        row.paste(Image.fromarray(picture).resize((_CELL_WIDTH, height)), (left, _CAPTION_HEIGHT))
        ImageDraw.Draw(row).text((left, 3), label, "black", ImageFont.load_default(14))
    return row


def write_clip(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """H.264, which needs even sides."""
    even = (np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)]) for frame in frames)
    write_video(path, even, fps, Encoding(quality=20, options={"preset": "veryfast", "colorspace": "smpte170m"}))
