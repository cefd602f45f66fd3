"""Build DreamZero's action head without some of its parts, so that their weights are never read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch


class Absent(torch.nn.Module):
    """Stands where a part would be. The head loads each encoder from a file, so this one names an empty file."""

    def __init__(self, no_weights: str) -> None:
        super().__init__()
        self.model = torch.nn.Module()
        self.text_encoder_pretrained_path = self.image_encoder_pretrained_path = self.vae_pretrained_path = no_weights


@contextmanager
def leaving_out(parts: Iterable[str], head_config: Any) -> Iterator[None]:
    """For as long as this lasts, the config has `Absent` for each part, such as `vae`."""
    own = {f"{part}_cfg": head_config[f"{part}_cfg"] for part in parts}
    with TemporaryDirectory() as folder:
        torch.save({}, no_weights := Path(folder, "empty.pth"))
        for key in own:
            head_config[key] = {"_target_": f"{__name__}.{Absent.__name__}", "no_weights": str(no_weights)}
        try:
            yield
        finally:
            for key, config in own.items():
                head_config[key] = config
