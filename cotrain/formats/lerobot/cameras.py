"""Which of a dataset's features are cameras, and which of those show colour."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from cotrain.errors import CotrainError, listing
from cotrain.formats.cameras import DEPTH_KEY, named_only, why_not_colour
from cotrain.formats.lerobot.catalogue import Catalogue
from cotrain.formats.lerobot.footage import is_picture_shape
from cotrain.formats.lerobot.metadata import INFO, Feature, Info, Modality
from cotrain.formats.parquet import is_numeric, leaf_type
from cotrain.formats.words import words_of
from cotrain.spacing import evenly
from cotrain.storage.file import Storage

_PROBES = 16
_NO_VIDEO = "no video"
# It matches whole words of a key.
_CAMERA_WORDS = re.compile(r"\b(images?|img|rgb|cam|cameras?|pixels|videos?)\b")


class Cameras(NamedTuple):
    keys: dict[str, str]  # by short name
    unusable: dict[str, str]  # key -> why
    named_only: dict[str, str]  # key -> why
    encoded: frozenset[str]  # the keys of columns that hold encoded pictures, or their paths
    arrays: frozenset[str]  # the keys of columns that hold pixels


def find_cameras(
    storage: Storage,
    info: Info,
    modality: Modality,
    catalogue: Catalogue,
    types: Mapping[str, pa.DataType],
    *,
    needs_videos: bool,
) -> Cameras:
    """`types` are those of the tables' columns."""
    features = info.features
    encoded = frozenset(key for key in info.cameras if key in types and _holds_encoded(types[key], features[key]))
    arrays = frozenset(key for key in features if key in types and _holds_arrays(key, types[key], features[key]))
    unusable = {}
    declared = [key for key in features if key in arrays or key in info.cameras]
    for key in declared:
        feature = features[key]
        if feature.is_depth or DEPTH_KEY.search(key) or (feature.has_one_channel and feature.dtype == "image"):
            unusable[key] = "a depth map, not a colour camera"
        elif key in arrays and not pa.types.is_integer(leaf_type(types[key])):
            unusable[key] = f"its arrays hold {leaf_type(types[key])}, not uint8"
        elif key not in encoded | arrays and (why := _why_no_videos(storage, catalogue, key)):
            unusable[key] = why
    if not needs_videos and unusable.keys() == set(declared):  # all were left behind, on purpose
        unusable = {key: why for key, why in unusable.items() if not why.startswith(_NO_VIDEO)}
    usable = [key for key in declared if key not in unusable]
    if not usable:
        causes = unusable or {key: f"dtype {feature.dtype!r}" for key, feature in features.items()}
        found = listing(f"{key} ({why})" for key, why in causes.items())
        raise CotrainError(
            "no usable colour camera. Expected a feature of dtype video or image, with its files where "
            f"`video_path` says, or a column of uint8 arrays; declared: {found}.",
            "Restore the files, or fix the template." if unusable else "Declare a camera under `features`.",
            file=storage.file(INFO),
        )
    doubtful = named_only({key: _why_not_colour(key, features[key]) for key in usable})
    return Cameras(_by_short_name(usable, modality), unusable, doubtful, encoded, arrays)


def _holds_encoded(kind: pa.DataType, feature: Feature) -> bool:
    if pa.types.is_struct(kind) and "bytes" in [field.name for field in kind]:
        return True
    return feature.dtype == "image" and not is_numeric(kind)


def _holds_arrays(key: str, kind: pa.DataType, feature: Feature) -> bool:
    is_meant = feature.dtype in ("uint8", "image") or _CAMERA_WORDS.search(" ".join(words_of(key)))
    return bool(is_meant) and feature.dtype != "video" and is_numeric(kind) and is_picture_shape(feature.sides)


def _why_no_videos(storage: Storage, catalogue: Catalogue, key: str) -> str | None:
    if catalogue.videos is None:
        return "neither a column of pictures nor a video file is listed for it"
    episodes = evenly(len(catalogue.ids), _PROBES)
    names = [catalogue.file_name(episode, key) for episode in episodes if catalogue.is_located(episode, key)]
    if not (names and catalogue.has_videos(key)):
        columns = f"videos/{key}/chunk_index, file_index and from_timestamp"
        return f"{catalogue.episode_list.name} does not say where its videos are: that takes the columns {columns}"
    return None if any(map(storage.has, names)) else f"{_NO_VIDEO} at {storage.file(names[0])}"


def _why_not_colour(key: str, feature: Feature) -> str | None:
    words = " ".join(words_of(key))
    if why := why_not_colour(key):
        return why
    if len(feature.sides) == 3 and 1 in feature.sides:
        return "it has one channel, so it is not a colour camera"
    if feature.dtype not in ("video", "image") and not _CAMERA_WORDS.search(words):
        return "an array that is not named like a camera"
    return None


def _by_short_name(usable: list[str], modality: Modality) -> dict[str, str]:
    keys = {name: entry.original_key or f"observation.images.{name}" for name, entry in modality.video.items()}
    cameras = {name: key for name, key in keys.items() if key in usable}
    for key in usable:
        if key not in cameras.values():
            short = re.sub(r"^(observations?[./_])?((images?|videos?|rgb)[./])?", "", key) or key
            cameras[key if short in cameras else short] = key
    return cameras
