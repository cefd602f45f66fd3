"""The splits and shards that dataset_info.json lists, a recipe's options, and what is known of published datasets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BeforeValidator, Field, ValidationError

from cotrain import limits
from cotrain.errors import CotrainError, listing
from cotrain.formats.rlds.features import Message
from cotrain.recipe.section import Section, explain
from cotrain.storage.base import File
from cotrain.storage.local import stays_inside
from cotrain.storage.text_files import read_json

INFO = "dataset_info.json"
MOST_SHARDS, MOST_EPISODES, MOST_IN_A_SHARD = 100_000, 10_000_000, 1_000_000
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_Name = Annotated[str, Field(max_length=limits.PATH_CHARACTERS)]

_Names = Annotated[tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)]


class _Split(Message):
    name: _Name
    shard_lengths: tuple[Annotated[int, Field(ge=0, le=MOST_IN_A_SHARD)], ...] = ()
    filepath_template: _Name = ""


class _Info(Message):
    name: _Name
    file_format: str = ""
    splits: tuple[_Split, ...] = ()


@dataclass(frozen=True)
class Splits:
    """Episodes are numbered by their place in the shards of the splits in use, `train` first."""

    dataset: str  # its own name
    shards: dict[str, range]  # by file name: episode numbers
    used: dict[str, range]  # by the split's name
    unused: dict[str, int]  # counts of episodes


def read_splits(file: File, wanted: Sequence[str]) -> Splits:
    """With none `wanted`, it is `train` or the only split."""
    info = _read_info(file)
    filled = sorted((split for split in info.splits if any(split.shard_lengths)), key=lambda one: one.name != "train")
    counts = {split.name: sum(split.shard_lengths) for split in filled}
    if not filled:
        raise CotrainError(
            "lists no split with episodes, so the dataset's build was never finished.",
            "Run `tfds build` to its end, or download the dataset again.",
            file=file,
        )
    names = list(counts) if "all" in wanted or (not wanted and len(counts) == 1) else wanted or ["train"]
    if absent := [name for name in names if name not in counts]:
        raise CotrainError(
            f"has no split {absent[0]!r}. Its splits: {listing(counts)}.",
            f"Name one, as in `options: {{split: {filled[0].name}}}`. To take a part of it, use `episodes`.",
            file=file,
        )
    chosen = [split for split in filled if split.name in names]
    lengths = [length for split in chosen for length in split.shard_lengths]
    if len(lengths) > MOST_SHARDS or sum(lengths) > MOST_EPISODES:
        cause = f"is past the limit of {MOST_SHARDS:,} shards or {MOST_EPISODES:,} episodes."
        raise CotrainError(cause, "Use fewer splits, or divide the dataset.", file=file)
    shards, used, total = {}, {}, 0
    for split in chosen:
        used[split.name] = range(total, total + counts[split.name])
        for index, length in enumerate(split.shard_lengths):
            if (name := _shard_name(file, info, split, index)) in shards:
                raise CotrainError(f"two shards are called {name!r}.", "Fix `filepathTemplate`.", file=file)
            if length:
                shards[name] = range(total, total := total + length)
    return Splits(info.name, shards, used, {name: count for name, count in counts.items() if name not in used})


def _read_info(file: File) -> _Info:
    try:
        info = _Info.model_validate(read_json(file))
    except ValidationError as error:
        raise CotrainError(explain(error), "\nRestore the file.", file=file) from None
    if info.file_format not in ("", "tfrecord"):
        raise CotrainError(
            f"its shards are {info.file_format[:60]} files, and cotrain reads only tfrecord.",
            "Build it with `tfds build --file_format=tfrecord`.",
            file=file,
        )
    return info


def _shard_name(file: File, info: _Info, split: _Split, index: int) -> str:
    """From the template and never from a listing, as copies often have shards of other builds among theirs."""
    count = len(split.shard_lengths)
    digits = max(5, len(str(count)))
    own, total = f"{index:0{digits}}", f"{count:0{digits}}"
    words = {"DATASET": info.name, "SPLIT": split.name, "FILEFORMAT": "tfrecord"}
    words |= {"SHARD_INDEX": own, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{own}-of-{total}"}
    name = re.sub(r"\{(\w+)\}", lambda field: words.get(field[1], field[0]), split.filepath_template or _USUAL_TEMPLATE)
    if "{" in name or len(name) > limits.PATH_CHARACTERS or not stays_inside(name):
        raise CotrainError(
            f"a shard would be called {name[:200]!r}, which is no file in the dataset's folder.",
            f"Fix `filepathTemplate`, whose fields are {listing(words)}.",
            file=file,
        )
    return name


class RldsOptions(Section):
    split: _Names = ()
    """One or several, or `all`; by default `train`, or the only one. Those beside `train` are held out."""
    bgr: _Names | bool | None = None
    """The cameras whose red and blue are swapped, or true for all."""
    widths: dict[str, Annotated[int, Field(ge=1, le=limits.COLUMN_WIDTH)]] = Field(default_factory=dict)
    """For a feature whose size varies from step to step, the width of its column. NaN fills the rest."""
    skip_first_step: bool = False
    """Start no window at an episode's first step."""
    verify: bool | None = None
    """Check each record against its checksum while indexing, which reads every byte. By default as `index_pictures`."""
    index_pictures: bool = True
    """Find each picture's place at set-up. If false, every read walks the camera's pictures of the whole episode."""


class Published(Section):
    fps: float | None = None
    bgr: tuple[str, ...] = ()  # cameras
    first_action_is_filler: bool = False


@cache
def published(dataset: str) -> Published:
    known = yaml.safe_load(Path(__file__).with_name("published.yaml").read_bytes())
    return Published(**known.get(dataset.removesuffix("_converted_externally_to_rlds"), {}))
