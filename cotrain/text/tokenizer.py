"""Token ids straight from a tokenizer's own file, so that they do not depend on the transformers version."""

import os
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from cotrain.errors import CotrainError, brief
from cotrain.output import write_text
from cotrain.text.prompts import Prompt

TEXT_LENGTH = 512
FILE_NAME = "tokenizer.json"
_MOST_CHARACTERS = 32 * TEXT_LENGTH  # no token is longer than 32, so the rest could never fit


class Tokenizer:
    """A T5-style tokenizer, such as UMT5's. Text never yields a control id, whatever it spells."""

    def __init__(self, definition: str, origin: object) -> None:
        """`definition` is the content of a tokenizer.json."""
        self.definition = definition.encode()  # as a str, UMT5's would take four bytes a character
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # noqa: BLE001 - the library raises nothing narrower
            raise CotrainError(f"{origin}: not a tokenizer's file ({error}).", "Download it again.") from None
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        pad, end, unknown = map(self._backend.token_to_id, ("<pad>", "</s>", "<unk>"))
        if pad is None or end is None or unknown is None:
            raise CotrainError(
                f"{origin}: lacks <pad>, </s> or <unk>.", "Use a T5-style tokenizer, such as google/umt5-xxl."
            )
        self._pad, self._end, self._unknown = pad, end, unknown
        added = self._backend.get_added_tokens_decoder()
        self._controls = {number: token.content for number, token in added.items() if token.special}
        self._controls |= {pad: "<pad>", end: "</s>", unknown: "<unk>"}
        self._fitted = lru_cache(maxsize=4096)(self._fit)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition.decode(), "tokenizer")

    def encode(self, prompt: str) -> tuple[np.ndarray, np.ndarray]:
        """Ids and attention mask, int64 [512]: padded on the right, and ending in one end-of-sequence id."""
        parts = (prompt.template, prompt.instruction) if isinstance(prompt, Prompt) else ("{instruction}", prompt)
        ids = self._fitted(*parts)
        padded, mask = np.full(TEXT_LENGTH, self._pad, np.int64), np.zeros(TEXT_LENGTH, np.int64)
        padded[: len(ids)], mask[: len(ids)] = ids, 1
        return padded, mask

    def count(self, text: str) -> int:
        """The tokens that the text would take if it were not shortened."""
        return len(self._ids(text))

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write tokenizer.json. `transformers.Trainer` calls this on its collator's tokenizer as it saves."""
        write_text(Path(folder) / FILE_NAME, self.definition.decode())

    def _fit(self, template: str, instruction: str) -> np.ndarray:
        """Shorten the instruction, not the template."""
        instruction = instruction[:_MOST_CHARACTERS]
        ids = self._ids(Prompt(template, instruction))
        if len(ids) > TEXT_LENGTH:
            too_long = bisect_left(
                range(len(instruction)),
                True,
                key=lambda size: self.count(Prompt(template, instruction[:size])) > TEXT_LENGTH,
            )
            if too_long == 0:
                raise CotrainError(
                    f"The template {template[:60]!r}... alone is over {TEXT_LENGTH} tokens.", "Shorten `prompt`."
                )
            ids = self._ids(Prompt(template, instruction[: too_long - 1]))
        return np.array(ids, np.int32)

    def _ids(self, text: str) -> list[int]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        pieces = zip(encoding.ids, encoding.tokens, strict=True)
        return [plain for number, piece in pieces for plain in self._without_controls(number, piece)] + [self._end]

    def _without_controls(self, number: int, piece: str) -> list[int]:
        """Control tokens are also pieces of the vocabulary, so text can spell them. Such a piece is cut in two."""
        if number not in self._controls:
            return [number]
        if piece.lstrip("▁") != self._controls[number].lstrip("▁") or len(piece) == 1:
            return [self._unknown]  # whichever id a rebuilt file gives to unknown characters
        halves = (token for half in (piece[:-1], piece[-1:]) for token in self._backend.model.tokenize(half))
        return [plain for token in halves for plain in self._without_controls(token.id, token.value)]


TokenizerLike = Tokenizer | str | os.PathLike[str] | Any


def load_tokenizer(source: TokenizerLike) -> Tokenizer:
    """From a hub name, a folder, or a tokenizer of transformers."""
    if isinstance(source, Tokenizer):
        return source
    if hasattr(source, "backend_tokenizer"):
        return Tokenizer(source.backend_tokenizer.to_str(), type(source).__name__)
    if not isinstance(source, str | os.PathLike):
        raise CotrainError(
            f"tokenizer: {source!r} is not a hub name, a folder or a fast tokenizer.", "Give one of those."
        )
    path = Path(source).expanduser()
    may_be_a_name = isinstance(source, str) and not source.startswith((".", "/", "~"))
    if may_be_a_name and not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, this never raises
        path = _download(str(source))
    if (path / "spiece.model").is_file() and not (path / FILE_NAME).exists():
        return _converted(path)
    file = path if path.is_file() else path / FILE_NAME
    try:
        status = file.stat()
        return _read(file, (status.st_size, status.st_mtime_ns))
    except (OSError, UnicodeDecodeError) as error:
        raise CotrainError(
            f"tokenizer {file}: cannot be read ({getattr(error, 'strerror', error)}).",
            f"Name a folder that holds {FILE_NAME}, or a hub model such as google/umt5-xxl.",
        ) from None


@lru_cache(maxsize=2)
def _read(file: Path, version: tuple[int, int]) -> Tokenizer:
    """Cached, as UMT5 takes a second and several hundred MB."""
    return Tokenizer(file.read_text(encoding="utf-8-sig"), file)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    try:
        # A copy in the cache is used as it is: a run's ids should not change, nor a thousand ranks call the hub.
        cached = try_to_load_from_cache(name, FILE_NAME)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, FILE_NAME))
    except Exception as error:  # noqa: BLE001 - which errors depends on the hub client's HTTP library
        raise CotrainError(
            f"tokenizer {name!r}: not a folder, and its {FILE_NAME} cannot be had from the hub ({brief(error)}).",
            "Check the name and the connection, or name a folder that holds the file: `tokenizer: PATH` "
            "in the recipe, --tokenizer PATH on the command line.",
        ) from None


def _converted(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        return load_tokenizer(AutoTokenizer.from_pretrained(folder))
    except Exception as error:  # noqa: BLE001 - which errors depends on the version and on optional packages
        raise CotrainError(
            f"tokenizer {folder}: has no {FILE_NAME}, and converting spiece.model failed ({brief(error)}).",
            f"Install sentencepiece and protobuf, or add {FILE_NAME}.",
        ) from None
