"""A small T5-style tokenizer, for the demo where UMT5 cannot be had."""

import string
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cotrain.text.tokenizer import FILE_NAME

_CONTROLS = ["<pad>", "</s>", "<unk>"]


def build_tokenizer(folder: Path, texts: Iterable[str]) -> Path:
    """It knows the words of `texts`, and spells out any others."""
    words = sorted({word for text in texts for word in text.split()})
    letters = ["▁", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces = [*_CONTROLS, *letters, *(f"▁{word}" for word in words)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], _CONTROLS.index("<unk>"), False))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(_CONTROLS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / FILE_NAME), pretty=False)
    return folder
