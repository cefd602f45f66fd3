"""meta/info.json and meta/modality.json, read leniently: only what is needed has to be right."""

import re
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from cotrain.errors import CotrainError, listing
from cotrain.formats.words import words_of
from cotrain.recipe.section import Section
from cotrain.storage.file import Storage
from cotrain.storage.json_files import read_json

INFO = "meta/info.json"
MODALITY = "meta/modality.json"
VERSIONS = ("2.0", "2.1", "3.0")
_EVALUATION_WORDS = {"test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout", "heldout"}


class _Lenient(Section):
    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Feature(_Lenient):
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
    features: dict[str, Feature]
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
