"""What the words of a name say, such as that a stream of pictures is no colour camera."""

import re
from collections.abc import Mapping

DEPTH_KEY = re.compile(r"depth(?!.*(rgb|colou?r))", re.IGNORECASE)  # a depth camera's colour stream is a colour camera
# These match whole words of a name.
_NOT_COLOUR = {
    "a segmentation": re.compile(r"\b(seg|segm|segment\w*|(seg|label) ?maps?|semantics?|instances?|panoptic|masks?)\b"),
    "a map of geometry or motion": re.compile(
        r"\b(normals?(?! cam| view| lens)|flow|disparity|point ?(cloud|map)|pcd|xyz)\b"
    ),
    "infrared": re.compile(r"\b(ir|infra|infrared|thermal)\b(?!.*(rgb|colou?r))"),
}


def words_of(name: str) -> list[str]:
    """In lower case, split at punctuation, numbers and capitals: `kLeftHand_0` is k, left, hand and 0."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def why_not_colour(name: str) -> str | None:
    words = " ".join(words_of(name))
    kinds = (kind for kind, pattern in _NOT_COLOUR.items() if pattern.search(words))
    kind = "a depth map" if DEPTH_KEY.search(name) else next(kinds, None)
    return kind and f"{kind} by its name, not a colour camera"


def named_only(doubts: Mapping[str, str | None]) -> dict[str, str]:
    """For `Schema.named_only_cameras`, from each usable camera's key and any reason to doubt it."""
    found = {key: f"{why}. List it under `views` to use it" for key, why in doubts.items() if why}
    return found if len(found) < len(doubts) else {}  # with nothing else to show, they are what the dataset is about
