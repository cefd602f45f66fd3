"""Choose a sample's instruction among its wordings and paraphrases, read its markers, and repair its text."""

import ast
import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import ftfy
import numpy as np
import regex
from pydantic import TypeAdapter, ValidationError

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.section import explain
from cotrain.storage.addresses import named_file, read_named_yaml
from cotrain.storage.base import FileInfo
from cotrain.storage.text_files import read_json

_MARKERS = regex.compile(r"<(LAPA|DREAM|COTRAIN)>")
_NARRATION_TAGS = regex.compile(r"(?<!\S)#(C|O|unsure|summary)\b", regex.IGNORECASE)  # Ego4D's
_PLACEHOLDERS = {"", "not provided", "n a"}
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_SPELT_LIST = regex.compile(rf"\[\s*({_QUOTED})(?:[\s,]*+{_QUOTED})*+[\s,]*\]")
_LABEL = regex.compile(
    r"""
    (?<![a-z]) ((in)?valid[a-z]* | (un)?success[a-z]* | failures?) (?![a-z]) (?!.*instruction)
    | (?<![a-z]) (?<!high.) (ratings? | quality) (?![a-z]) (?!.*(instruction|task|action|caption|prompt|language))
    | frame_type | _id$ | \.(verb|object|hand|\w+_location)$
    """,
    regex.VERBOSE,
)

Paraphrases = Mapping[str, tuple[str, ...]]  # by `wording_key`


@dataclass(frozen=True)
class Instruction:
    text: str | None = None  # None where the default instruction stands in
    markers: frozenset[str] = frozenset()  # of "lapa", "dream" and "cotrain"

    @classmethod
    @lru_cache(maxsize=4096)
    def read(cls, text: str) -> Self:
        rest = _first_of_spelt_list(_MARKERS.sub("", text))  # a marker may stand before the list
        rest = _NARRATION_TAGS.sub("", rest)
        is_placeholder = " ".join(regex.findall(r"[^\p{P}\s|~^+=<>`$]+", rest.lower())) in _PLACEHOLDERS
        return cls(None if is_placeholder else rest, frozenset(marker.lower() for marker in _MARKERS.findall(text)))


def usable_instructions(candidates: Iterable[object]) -> list[Instruction]:
    """Those that are not empty or placeholders, in order."""
    read = (wording for candidate in candidates for wording in _wordings(Instruction.read(_as_text(candidate))))
    return [instruction for instruction in read if instruction.text is not None or instruction.markers]


def choose_instruction(candidates: Iterable[object], rng: np.random.Generator | None) -> Instruction:
    """A random usable one, or without a generator the first."""
    usable = usable_instructions(candidates) or [Instruction()]
    return usable[0 if rng is None else int(rng.random() * len(usable))]


def markers_of(embodiment: Embodiment, instruction: Instruction) -> frozenset[str]:
    """What the sample is, by its recipe and by its text."""
    return instruction.markers | {embodiment.instance}


def is_label(name: str) -> bool:
    """Whether an annotation's name says that it grades or tags an episode, and so is no instruction.

    `instruction_quality` does. `operating_instruction` and `quality_check.task` do not.
    """
    return bool(_LABEL.search(regex.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


@lru_cache(maxsize=4096)
def cleaned(text: str, formalize: bool, lowercase: bool = True) -> str:
    """Repaired before it is lower-cased, as repairing reads the case of mangled letters."""
    text = html.unescape(html.unescape(ftfy.fix_text(text)))
    text = " ".join((regex.sub(r"[^\w\s]", "", text) if formalize else text).split())
    return text.lower() if lowercase else text


def _wordings(whole: Instruction) -> list[Instruction]:
    """Some releases join the wordings of a task as `a | b | c`."""
    if " | " not in (whole.text or ""):
        return [whole]
    texts = (Instruction.read(text).text for text in str(whole.text).split(" | "))
    return [Instruction(text, whole.markers) for text in texts if text] or [Instruction(None, whole.markers)]


def _as_text(value: object) -> str:
    while isinstance(value, list | tuple | np.ndarray):
        value = value.tolist() if isinstance(value, np.ndarray) else next(iter(value), None)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str | None):
        raise CotrainError(f"An instruction must be text, not {repr(value)[:60]}.", "Look a task index up first.")
    return _first_of_spelt_list(value or "")


def _first_of_spelt_list(text: str) -> str:
    """Any other text is left as it is."""
    if not (spelt := _SPELT_LIST.fullmatch(text.strip())):
        return text
    try:
        return str(ast.literal_eval(spelt[1]))
    except (SyntaxError, ValueError):  # a backslash that starts no escape
        return str(spelt[1][1:-1])


def wording_key(text: str) -> str:
    """Equal for texts that differ only in letter case, spacing and punctuation."""
    return cleaned(text, True)


def read_paraphrases(given: Mapping[str, Sequence[str]] | str | None, retry_seconds: float) -> Paraphrases:
    """From the recipe's own mapping, or the file that it names."""
    if isinstance(given, str):
        return _read(given, named_file(given, retry_seconds).info(), retry_seconds)
    return _keyed(given or {})


def wordings_of(instruction: Instruction, paraphrases: Paraphrases) -> tuple[str | None, ...]:
    return instruction.text, *(paraphrases.get(wording_key(instruction.text or ""), ()) if paraphrases else ())


def paraphrased(instruction: Instruction, paraphrases: Paraphrases, rng: np.random.Generator) -> Instruction:
    """The instruction's own wording and each of its paraphrases are equally likely."""
    wordings = wordings_of(instruction, paraphrases)
    return replace(instruction, text=wordings[rng.integers(len(wordings))])


@lru_cache(maxsize=4)  # many datasets may share one
def _read(path: str, identity: FileInfo | None, retry_seconds: float) -> Paraphrases:
    if path.lower().endswith(".json"):
        content = read_json(named_file(path, retry_seconds), unique_keys=True)
    else:
        content = read_named_yaml(path, retry_seconds)
    try:
        return _keyed(TypeAdapter(dict[str, list[str]]).validate_python(content))
    except ValidationError as error:
        raise CotrainError(f"{explain(error)}.", "Map each instruction to a list of texts.", file=path) from None


def _keyed(given: Mapping[str, Sequence[str]]) -> Paraphrases:
    keyed: dict[str, tuple[str, ...]] = {}
    for text, wordings in given.items():
        key = wording_key(text)
        keyed[key] = (*keyed.get(key, ()), *filter(str.strip, wordings))
    return keyed
