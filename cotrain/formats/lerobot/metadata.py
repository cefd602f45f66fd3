"""meta/info.json and meta/modality.json, read leniently: only what is needed has to be right."""

import re
import string
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, NoReturn, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from cotrain import limits
from cotrain.errors import CotrainError, listing
from cotrain.formats.names import words_of
from cotrain.recipe.section import Section
from cotrain.storage.base import Storage
from cotrain.storage.local import stays_inside
from cotrain.storage.text_files import read_json

INFO = "meta/info.json"
MODALITY = "meta/modality.json"
VERSIONS = ("2.0", "2.1", "3.0")
_EVALUATION_WORDS = {"test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout", "heldout"}

# Writers name the fields in many ways. The first pattern that a name matches says what it means.
_MEANINGS = {"chunk": "chunk", "episode": "^ep|traj", "file": "file", "camera": "key|cam|video|image|view"}


class _Lenient(Section):
    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class DeclaredFeature(_Lenient):
    dtype: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] = ""
    shape: Any = None
    names: Any = None
    info: dict[str, Any] = Field(default_factory=dict)
    video_info: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_depth(self) -> bool:
        details = self.video_info | self.info
        return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))

    @property
    def has_one_channel(self) -> bool:
        return isinstance(self.shape, list) and (len(self.shape) == 2 or 1 in self.shape)

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape; empty if it is not a list of whole numbers."""
        is_shape = isinstance(self.shape, list) and all(isinstance(side, int) for side in self.shape)
        return tuple(self.shape) if is_shape else ()

    def dimension_names(self, width: int) -> tuple[str, ...] | None:
        """One name for each dimension, if `names` gives that, however it is nested."""
        names = _flat_names(self.names)
        return tuple(names) if len(names) == width else None


def _flat_names(names: Any) -> list[str]:
    if isinstance(names, dict):
        if all(type(index) is int for index in names.values()):
            return sorted(names, key=names.__getitem__)
        groups = {group: _flat_names(members) for group, members in names.items()}
        return [f"{group}.{name}" if len(groups) > 1 else name for group, members in groups.items() for name in members]
    if isinstance(names, list):
        return [name for item in names for name in _flat_names(item)]
    return [] if names is None else [str(names)]


class Info(_Lenient):
    codebase_version: str
    fps: Annotated[float, Field(ge=0.001, le=100_000)]
    features: dict[str, DeclaredFeature]
    data_path: str
    video_path: str | None = None
    chunks_size: Annotated[int, Field(ge=1, lt=2**62)] = 1000
    robot_type: Any = None
    discarded_episode_indices: tuple[Annotated[int, Field(ge=0, lt=2**62)], ...] = ()
    total_episodes: Any = None
    total_frames: Any = None
    splits: Any = None

    @property
    def cameras(self) -> list[str]:
        """The keys that are declared as videos or pictures."""
        return [key for key, feature in self.features.items() if feature.dtype in ("video", "image")]

    @property
    def evaluation_splits(self) -> dict[str, tuple[range, ...]]:
        """The episode numbers of each split that is named for testing or validation."""
        return {
            name: tuple(
                range(int(start or 0), int(stop or 2**62)) if colon else range(int(one), int(one) + 1)
                for start, colon, stop, one in re.findall(r"(\d{0,18}) *(:) *(\d{0,18})|(\d{1,18})", _spelt(episodes))
            )
            for name, episodes in (self.splits.items() if isinstance(self.splits, dict) else ())
            if _EVALUATION_WORDS.intersection(words_of(name))
        }

    @property
    def shares_files(self) -> bool:
        return _version(self.codebase_version) == "3.0"


class ModalityEntry(_Lenient):
    original_key: str | None = None


class ModalityPart(ModalityEntry):
    start: NonNegativeInt
    end: PositiveInt
    absolute: bool = True
    rotation_type: str | None = None

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"`end` ({self.end}) must be above `start` ({self.start})")
        return self


class Modality(_Lenient):
    state: dict[str, ModalityPart] = Field(default_factory=dict)
    action: dict[str, ModalityPart] = Field(default_factory=dict)
    video: dict[str, ModalityEntry] = Field(default_factory=dict)
    annotation: dict[str, ModalityEntry] = Field(default_factory=dict)


def read_info(storage: Storage) -> Info:
    file = storage.file(INFO)
    keys = read_json(file)
    says_lance = "lance" in str(keys.get("storage_format")).lower() or ".lance" in str(keys.get("data_path"))
    if says_lance and not any(name.endswith(".parquet") for name in storage.names("data")):
        raise lance_refusal(storage)
    if _version(keys.get("codebase_version")) not in VERSIONS:
        raise CotrainError(
            f"codebase_version is {repr(keys.get('codebase_version'))[:60]}, but cotrain reads LeRobot "
            f"{listing('v' + version for version in VERSIONS)}.",
            "Convert the dataset with LeRobot's scripts.",
            file=file,
        )
    return Info.parse(keys, file)


def lance_refusal(storage: Storage) -> CotrainError:
    return CotrainError(
        "the dataset is in LeRobot's Lance storage, and cotrain reads only its parquet and video files.",
        "Use the dataset that this one was converted from, or write it again in LeRobot's default storage.",
        file=storage.location,
    )


def read_modality(storage: Storage) -> Modality:
    if not storage.has(MODALITY):
        return Modality()
    return Modality.parse(read_json(storage.file(MODALITY)), storage.file(MODALITY))


def _spelt(episodes: object) -> str:
    """A split is a range such as "40:50", or a list of ranges and numbers."""
    return ",".join(map(str, episodes)) if isinstance(episodes, list) else episodes if isinstance(episodes, str) else ""


def _version(declared: object) -> str:
    match = re.fullmatch(r"v?(\d)(\.\d+)?(\.\d+)?", str(declared).strip().lower())
    return f"{match[1]}{match[2] or '.0'}" if match else ""


@dataclass(frozen=True)
class PathTemplate:
    text: str  # with the fields renamed to their meanings
    per_episode: bool
    per_file: bool
    origin: str  # where it is written, and how

    @classmethod
    def parse(cls, template: str, origin: str, cameras: list[str]) -> Self:
        """`cameras` are the keys that will be put into it; none for the tables' template."""
        quoted = f"{origin} {template[:200]!r}"

        def refuse(cause: str) -> NoReturn:
            raise CotrainError(f"{quoted} {cause}.", "Fix the template.")

        try:
            pieces = list(string.Formatter().parse(template))
        except ValueError as error:
            refuse(f"is not a valid template ({error})")
        text, meanings = "", set()
        for literal, name, spec, _ in pieces:
            text += literal.replace("{", "{{").replace("}", "}}").replace("\\", "/")
            if name is None:
                continue
            meaning = next((meaning for meaning, words in _MEANINGS.items() if re.search(words, name)), None)
            allowed = "s?" if meaning == "camera" else r"(0[>=]?)?\d{0,2}d?"
            if not meaning or not name.isidentifier() or not re.fullmatch(allowed, spec or ""):
                refuse(f"has the field {name!r}, which is no plain episode_index, chunk_index, file_index or video_key")
            text += f"{{{meaning}:{spec}}}"
            meanings.add(meaning)
        if len(cameras) > 1 and "camera" not in meanings:
            refuse("has no {video_key}, so every camera would show the same video")
        parsed = cls(text.removeprefix("./"), "episode" in meanings, "file" in meanings, quoted)
        for camera in cameras or [""]:
            example = parsed.name(episode=0, chunk=0, file=0, camera=camera)
            if len(example) > limits.PATH_CHARACTERS:
                refuse(f"gives a path past the limit of {limits.PATH_CHARACTERS} characters")
            if not stays_inside(example):
                refuse(f"gives {example[:200]!r}, which is not a path inside the dataset's folder")
        return parsed

    def check_tells_apart(self, pairs: np.ndarray) -> None:
        """`pairs` is int64 [N, 2], chunks and files. Two of them under one name would show the wrong episode."""
        if self.per_episode or self.per_file:
            return
        distinct = np.unique(pairs[(pairs >= 0).all(axis=1)], axis=0).tolist()
        if len({self.name(episode=0, chunk=chunk, file=file) for chunk, file in distinct}) < len(distinct):
            raise CotrainError(
                f"{self.origin} has no episode_index or file_index, so it names one file where there must be several.",
                "Fix the template.",
            )

    def name(self, *, episode: int, chunk: int, file: int, camera: str = "") -> str:
        return self.text.format(episode=episode, chunk=chunk, file=file, camera=camera)

    def shared_files(self, storage: Storage) -> dict[str, tuple[int, int]]:
        """By name, the chunk and file numbers of all files that this template can name. Others are strays."""
        found = {}
        for name in storage.names(self.text.partition("{")[0].rpartition("/")[0]):
            numbers = [0, *map(int, re.findall(r"\d{1,15}", name)[-4:])]
            for chunk, file in product(numbers, repeat=2):
                if self.name(episode=0, chunk=chunk, file=file) == name:
                    found[name] = chunk, file
                    break
        return found
