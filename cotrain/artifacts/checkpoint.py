"""Find a processor in a trainer's checkpoint, without the trainer."""

import io
import json
import os
import pickle
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cotrain.artifacts.state import STATE_FILE, STATE_KEY, check_state, unpack_text
from cotrain.errors import CotrainError, DataFault, brief, listing
from cotrain.storage.base import File
from cotrain.text.tokenizer import Tokenizer

# Where a sharded checkpoint of Lightning keeps what is no weight: under FSDP, and under DeepSpeed.
_UNSHARDED = ("meta.pt", "checkpoint/*mp_rank_00_model_states.pt")


def stored_processor(
    checkpoint: str | os.PathLike[str] | Mapping[str, Any], dataset: int | str, origin: object
) -> tuple[Any, Tokenizer]:
    """One dataset's processor, still to be validated, and the tokenizer."""
    state = stored_state(checkpoint, origin, "Check the path; or load it yourself, and pass the dict.")
    names = list(state.get("processors", {}))
    name = names[dataset] if isinstance(dataset, int) and 0 <= dataset < len(names) else dataset
    if name not in names:
        raise CotrainError(f"{origin}: has no dataset {dataset!r}.", f"Choose by index or name from: {listing(names)}.")
    try:
        definition = unpack_text(state["tokenizer"])
    except (KeyError, ValueError, zlib.error):
        raise CotrainError(f"{origin}: its tokenizer is missing or damaged.", "Use another checkpoint.") from None
    return state["processors"][name], Tokenizer(definition, origin)


def stored_state(checkpoint: str | os.PathLike[str] | Mapping[str, Any], origin: object, advice: str) -> dict[str, Any]:
    """The stream's state. `advice` is for a file that torch cannot load."""
    return _data_module_state(checkpoint if isinstance(checkpoint, Mapping) else _loaded(checkpoint, advice), origin)


def remote_state(file: File, advice: str) -> dict[str, Any]:
    """As `stored_state`. The weights go to the meta device, so that they take no memory."""
    try:
        with file.open() as content:
            loaded = torch.load(io.BufferedReader(content), "meta", weights_only=True)
    except (DataFault, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise CotrainError(f"cannot be loaded with weights_only=True ({brief(error)}).", advice, file=file) from None
    return _data_module_state(loaded, file)


def state_in(folder: Path) -> dict[str, Any]:
    """The stream's state in a checkpoint of `CotrainTrainer`."""
    file = folder / STATE_FILE
    try:
        return check_state(json.loads(file.read_bytes()), file)
    except (OSError, ValueError) as error:
        raise CotrainError(
            f"cannot be read ({brief(error)}).", "Name a checkpoint that CotrainTrainer saved.", file=file
        ) from None


def _loaded(file: str | os.PathLike[str], advice: str) -> object:
    if (path := Path(file).expanduser()).is_dir():
        unsharded = [found for pattern in _UNSHARDED for found in sorted(path.glob(pattern))]
        if (path / STATE_FILE).exists() or not unsharded:
            return state_in(path)
        path = unsharded[0]
    try:
        # Mapped, so that the model's weights are never read.
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise CotrainError(f"cannot be loaded with weights_only=True ({brief(error)}).", advice, file=file) from None


def _data_module_state(loaded: object, origin: object) -> dict[str, Any]:
    # Lightning files the state under the data module's class name, which a subclass changes.
    for item in (loaded, *loaded.values()) if isinstance(loaded, Mapping) else ():
        if isinstance(item, dict) and item.get("format") == STATE_KEY:
            return check_state(item, origin)
    raise CotrainError(f"{origin}: holds no CotrainDataModule state.", "Save it with weights_only=False.")
