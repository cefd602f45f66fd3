"""The encoders that can be named: T5 and UMT5 of transformers, Wan's VAEs of diffusers, or the user's own."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from einops import rearrange

from cotrain.errors import CotrainError, brief, listing
from cotrain.storage.local import local_file
from cotrain.storage.text_files import read_json
from cotrain.stores.staleness import SUBFOLDERS, encoder_folder, weights_digest
from cotrain.stores.store import EncoderIdentity, StoreKind
from cotrain.text.tokenizer import FILE_NAME

_CONFIG = "config.json"
_EMBEDDING = "encoder.embed_tokens.weight"
_CHOICES = "Name a folder, a model on the hub, or module:callable."


@dataclass(frozen=True)
class Encoder:
    identity: EncoderIdentity
    encode: Callable[..., Any]  # of ids and mask, or of images
    folder: Path | None = None  # that holds its files, or the pipeline that it is part of


def load_encoder(name: str, kind: StoreKind, device: torch.device, precision: str | None) -> Encoder:
    if match := re.fullmatch(r"([\w.]+):([\w.]+)", name):
        if precision:
            raise CotrainError(f"{name}: an encoder of your own chooses its precision.", "Leave that option out.")
        encode = _own(name, match[1], match[2], device)
        facts = {str(key): str(value) for key, value in getattr(encode, "facts", {}).items()}
        return Encoder(EncoderIdentity(name=name, facts=facts), encode)
    if (precision := precision or "float32") not in ("float32", "bfloat16"):
        raise CotrainError(f"There is no precision {precision!r}.", "Choose float32 or bfloat16.")
    root = Path(name) if Path(name).is_absolute() else _hub_folder(name, kind)
    folder = encoder_folder(root, kind)
    if not (folder / _CONFIG).is_file():
        raise CotrainError(f"holds no {_CONFIG}, so it is no encoder.", _CHOICES, file=folder)
    config = read_json(local_file(folder / _CONFIG))
    model_class, encoding = (_text_model if kind == "text" else _video_model)(name, config)
    try:
        model, loading = model_class.from_pretrained(
            name,
            subfolder=SUBFOLDERS[kind] * (folder != root),
            torch_dtype=getattr(torch, precision),
            output_loading_info=True,
        )
    except Exception as error:  # noqa: BLE001 - which errors depends on the library, and on the weights' format
        raise CotrainError(f"encoder {name}: cannot be loaded ({brief(error)}).", "Download it again.") from None
    missing = set(loading["missing_keys"])
    if _EMBEDDING in missing:  # Wan's UMT5 stores it only as `shared`, which some versions do not copy
        model.encoder.embed_tokens.weight = model.shared.weight
    if missing := missing - {_EMBEDDING}:  # the library gives them random values, and only warns
        cause = f"encoder {name}: its files lack the weights {listing(sorted(missing), 4)}."
        raise CotrainError(cause, "Download it again.")
    identity = EncoderIdentity(name=name, weights=weights_digest(folder), precision=precision)
    return Encoder(identity, encoding(model.to(device).eval()), root)


def _own(name: str, module: str, attribute: str, device: torch.device) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:  # noqa: PTH109 - as `python -m` would have it
        sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        found: Any = importlib.import_module(module)
        for part in attribute.split("."):
            found = getattr(found, part)
    except (ModuleNotFoundError, AttributeError) as error:
        raise CotrainError(f"encoder {name}: {error}.", "Name a function that takes the device.") from None
    try:
        inspect.signature(found).bind(device)
    except TypeError:
        encode = None
    else:
        encode = found(device)
    if not callable(encode):
        raise CotrainError(
            f"encoder {name}: does not make an encoder.",
            "Write a function that takes the device, loads the model, and returns the function that encodes.",
        )
    return encode


def _hub_folder(name: str, kind: StoreKind) -> Path:
    """Its snapshot in the hub's cache, with its configuration. Loading adds the weights."""
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        for subfolder in ("", "tokenizer") if kind == "text" else ():  # to compare it with the recipe's
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, FILE_NAME, subfolder=subfolder)
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(name, _CONFIG, subfolder=SUBFOLDERS[kind])).parents[1]
        return Path(hf_hub_download(name, _CONFIG)).parent
    except Exception as error:  # noqa: BLE001 - which errors depends on the hub client's HTTP library
        raise CotrainError(
            f"encoder {name!r}: not a folder, and it cannot be had from the hub ({brief(error)}).", _CHOICES
        ) from None


def _text_model(name: str, config: dict[str, Any]) -> tuple[Any, Callable[[Any], Callable[..., Any]]]:
    import transformers

    classes = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel", "mt5": "MT5EncoderModel"}
    if (model_type := config.get("model_type")) not in classes:
        raise CotrainError(
            f"encoder {name}: is {model_type or config.get('_class_name')}, and neither T5 nor UMT5.",
            "Give it as module:callable.",
        )

    def encoding(model: Any) -> Callable[..., torch.Tensor]:
        def encode(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            if ids.max() >= model.config.vocab_size:
                raise CotrainError(
                    f"encoder {name}: knows {model.config.vocab_size:,} tokens, but is given id {ids.max()}.",
                    f"Use its own tokenizer: `tokenizer: {name}` in the recipe.",
                )
            return model(input_ids=ids, attention_mask=mask).last_hidden_state

        return encode

    return getattr(transformers, classes[model_type]), encoding


def _video_model(name: str, config: dict[str, Any]) -> tuple[Any, Callable[[Any], Callable[..., Any]]]:
    if (class_name := config.get("_class_name")) != "AutoencoderKLWan":
        raise CotrainError(
            f"encoder {name}: is {class_name or config.get('model_type')}, and not Wan's VAE as diffusers saves it.",
            "Give it as module:callable.",
        )
    try:
        from diffusers import AutoencoderKLWan
    except ModuleNotFoundError:
        raise CotrainError(f"encoder {name}: needs diffusers.", 'Run `pip install "cotrain[diffusers]"`.') from None

    def encoding(vae: Any) -> Callable[..., torch.Tensor]:
        mean, spread = (
            torch.tensor(values, device=vae.device).reshape(-1, 1, 1, 1)
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        side = 2 ** (len(vae.config.dim_mult) - 1) * (vae.config.get("patch_size") or 1)

        def encode(images: torch.Tensor) -> torch.Tensor:
            _, frames, height, width, _ = images.shape
            if frames % 4 != 1 or height % side or width % side:  # it would drop the rest without a word
                raise CotrainError(
                    f"encoder {name}: takes 1 + 4n frames whose sides are multiples of {side}, not {frames} of "
                    f"{height}×{width}.",
                    "Change the recipe's `window` or `video`.",
                )
            video = (rearrange(images, "b t h w c -> b c t h w") / 127.5 - 1).to(vae.dtype)
            return ((vae.encode(video).latent_dist.mode() - mean) / spread).to(vae.dtype)

        return encode

    return AutoencoderKLWan, encoding
