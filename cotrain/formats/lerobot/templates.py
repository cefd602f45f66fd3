"""The path templates of info.json."""

import re
import string
from dataclasses import dataclass
from itertools import product
from typing import NoReturn, Self

import numpy as np

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.storage.file import Storage
from cotrain.storage.folder import stays_inside

# Writers name the fields in many ways. The first pattern that a name matches says what it means.
_MEANINGS = {"chunk": "chunk", "episode": "^ep|traj", "file": "file", "camera": "key|cam|video|image|view"}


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
