"""Token ids straight from a tokenizer's own file, so that they do not depend on the transformers version."""

import codecs
import os
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import tokenizers

from cotrain.errors import CotrainError, brief
from cotrain.output import write_text
from cotrain.text.prompts import Prompt

TEXT_LENGTH = 512
FILE_NAME = "tokenizer.json"
_LONGEST_TOKEN = 32  # characters
_T5_CONTROLS = ("<pad>", "</s>", "<unk>")
_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|endoftext|>")
# What `tokenizer: null` stands for: it knows no word, so states and processors have one form with or without text ids.
_ABSENT = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>")).to_str()


class Tokenizer:
    """Any fast tokenizer, such as UMT5's. Text never yields a control id, whatever it spells."""

    def __init__(
        self, definition: str | bytes, origin: object, length: int = TEXT_LENGTH, pad_token: str | None = None
    ) -> None:
        """`definition` is the content of a tokenizer.json."""
        # As a str, UMT5's would take four bytes a character.
        self.definition = definition.encode() if isinstance(definition, str) else definition
        try:
            self._backend = backend = tokenizers.Tokenizer.from_buffer(self.definition)
        except Exception as error:  # noqa: BLE001 - the library raises nothing narrower
            raise CotrainError(f"{origin}: not a tokenizer's file ({error}).", "Download it again.") from None
        self._origin, self._pad_tokens = origin, [(backend.padding or {}).get("pad_token", "<pad>"), *_PAD_TOKENS]
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True

        framed = backend.encode("a")
        own = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [0, -1]
        self._opening, self._closing = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]
        t5 = {backend.token_to_id(token): token for token in _T5_CONTROLS}
        if None not in t5 and not self._opening:  # whether or not its file says so
            self._closing, self._pad_tokens = [cast(int, backend.token_to_id("</s>"))], ["<pad>"]
        self._unknown, self._controls = backend.token_to_id("<unk>"), {}
        if self._unknown is not None and (None not in t5 or isinstance(backend.model, tokenizers.models.Unigram)):
            added = backend.get_added_tokens_decoder()
            self._controls = {number: token.content for number, token in added.items() if token.special} | t5
        self._set(length, pad_token)

    @property
    def is_absent(self) -> bool:
        return self._backend.get_vocab_size() == 1

    def with_settings(self, length: int, pad_token: str | None) -> Self:
        """Shares the vocabulary, which is large."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._set(length, pad_token)
        other.encode("")  # so that a missing padding token is refused now
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition, "tokenizer", self.length, self.pad_token)

    def encode(self, prompt: str) -> tuple[np.ndarray, np.ndarray]:
        """Ids and attention mask, int64 [length]: between the tokenizer's own control ids, and padded on the right."""
        if self._pad is None:
            raise CotrainError(
                f"{self._origin}: has no padding token {self.pad_token or 'of a usual name'}.",
                "Name one of its tokens under `text.pad_token`.",
            )
        parts = (prompt.template, prompt.instruction) if isinstance(prompt, Prompt) else ("{instruction}", prompt)
        ids = self._fitted(*parts)
        padded, mask = np.full(self.length, self._pad, np.int64), np.zeros(self.length, np.int64)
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

    def _set(self, length: int, pad_token: str | None) -> None:
        self.length, self.pad_token, self._fitted = length, pad_token, lru_cache(maxsize=4096)(self._fit)
        ids = map(self._backend.token_to_id, [pad_token] if pad_token else self._pad_tokens)
        self._pad = next((number for number in ids if number is not None), None)

    def _fit(self, template: str, instruction: str) -> np.ndarray:
        """Shorten the instruction, not the template."""
        instruction = instruction[: _LONGEST_TOKEN * self.length]  # the rest could never fit
        ids = self._ids(Prompt(template, instruction))
        if len(ids) > self.length:
            too_long = bisect_left(
                range(len(instruction)),
                True,
                key=lambda size: self.count(Prompt(template, instruction[:size])) > self.length,
            )
            if too_long == 0:
                raise CotrainError(
                    f"The template {template[:60]!r}... alone is over {self.length} tokens.",
                    "Shorten the embodiment's `prompt`, or raise `text.length`.",
                )
            ids = self._ids(Prompt(template, instruction[: too_long - 1]))
        return np.array(ids, np.int32)

    def _ids(self, text: str) -> list[int]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        pieces = zip(encoding.ids, encoding.tokens, strict=True)
        plain = [plain for number, piece in pieces for plain in self._without_controls(number, piece)]
        return [*self._opening, *plain, *self._closing]

    def _without_controls(self, number: int, piece: str) -> list[int]:
        """Control tokens are also pieces of the vocabulary, so text can spell them. Such a piece is cut in two."""
        if number not in self._controls:
            return [number]
        if piece.lstrip("▁") != self._controls[number].lstrip("▁") or len(piece) == 1:
            return [cast(int, self._unknown)]  # whichever id a rebuilt file gives to unknown characters
        halves = [token for half in (piece[:-1], piece[-1:]) for token in self._backend.model.tokenize(half)]
        if any(token.value == piece for token in halves):  # a vocabulary of whole words knows neither half
            return [cast(int, self._unknown)]
        return [plain for token in halves for plain in self._without_controls(token.id, token.value)]


TokenizerLike = Tokenizer | str | os.PathLike[str] | Any


def load_tokenizer(source: TokenizerLike) -> Tokenizer:
    """From a hub name, a folder, or a tokenizer of transformers."""
    if isinstance(source, Tokenizer):
        return source
    if source is None:
        return Tokenizer(_ABSENT, "tokenizer")
    if hasattr(source, "backend_tokenizer"):
        fast: Any = source
        return Tokenizer(fast.backend_tokenizer.to_str(), type(fast).__name__, pad_token=fast.pad_token)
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
    except OSError as error:
        raise CotrainError(
            f"tokenizer {file}: cannot be read ({error.strerror}).",
            f"Name a folder that holds {FILE_NAME}, or a hub model such as google/umt5-xxl.",
        ) from None


@lru_cache(maxsize=2)
def _read(file: Path, version: tuple[int, int]) -> Tokenizer:
    """Cached, as UMT5 takes a second and several hundred MB."""
    return Tokenizer(file.read_bytes().removeprefix(codecs.BOM_UTF8), file)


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
