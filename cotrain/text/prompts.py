"""Prompts: an instruction inside its embodiment's template."""

from collections import Counter
from collections.abc import Collection
from typing import Self

import regex

from cotrain.recipe.embodiment import Embodiment, Slot, View
from cotrain.recipe.sample_format import Text

# DreamZero's strings, on which released checkpoints were trained; see NOTICE.
DEFAULT_INSTRUCTION = "Perform the default behavior."
NEGATIVE_PROMPT = (
    "Vibrant colors, overexposed, static, blurry details, text, subtitles, style, artwork, painting, image, still, "
    "grayscale, dull, worst quality, low quality, JPEG artifacts, ugly, mutilated, extra fingers, bad hands, bad face, "
    "deformed, disfigured, mutated limbs, fused fingers, stagnant image, cluttered background, three legs, "
    "many people in the background, walking backwards."
)

_PERSON = regex.compile(r"(?i)(c|he|she|someone|(a |the )?person|a human) (?=\w+s\b)")  # Ego4D's wearer is C
_SUBJECT = regex.compile(
    r"(?i)(an?|the|(in )?this|in the|these|there|he|she|they|someone|person|people|(wo)?man|two|three|several) "
)
_TEMPLATES_SUBJECT = regex.compile(r"\b(a|[Tt]he) (human|robot) (?=\{instruction\})")
_COUNTS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six"}


class Prompt(str):
    """A finished prompt that remembers its parts, so that a tokenizer can shorten the instruction alone."""

    template: str
    instruction: str

    def __new__(cls, template: str, instruction: str) -> Self:
        prompt = super().__new__(cls, " ".join(template.replace("{instruction}", instruction).split()))
        prompt.template, prompt.instruction = template, instruction
        return prompt

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.template, self.instruction


def with_one_subject(template: str, instruction: str) -> Prompt:
    """The prompt, without a second subject where the instruction is a sentence with one of its own."""
    if "a human {instruction}" in template and (person := _PERSON.match(instruction)):
        return Prompt(template, instruction[person.end() :])
    if _SUBJECT.match(instruction):
        template = _TEMPLATES_SUBJECT.sub("", template)
    return Prompt(template, instruction)


def default_instruction(settings: Text) -> str:
    return DEFAULT_INSTRUCTION if settings.default_instruction is None else settings.default_instruction


def negative_prompt(settings: Text) -> str:
    return NEGATIVE_PROMPT if settings.negative_prompt is None else settings.negative_prompt


def template_of(embodiment: Embodiment, absent: Collection[str] = ()) -> str:
    """The recipe's own template, or one worded from its layout. `absent` names views that will be black."""
    if embodiment.prompt is not None:
        return embodiment.prompt
    slots, views = embodiment.slots, embodiment.listed_views
    if len(slots) == 1:
        return "A single view video shows that a robot {instruction}"
    shown = {slot: view for slot, view in zip(slots, views, strict=False) if view.name not in absent}
    slots = tuple(sorted(slots, key=lambda slot: (slot.top, slot.left)))
    regions = [_region(slot) for slot in slots]
    if max(Counter(regions).values()) > 1:
        regions = [f"{region} (number {number})" for number, region in enumerate(regions, start=1)]
    clauses = [
        f"the {region} view " + (f"shows the {_label(shown[slot])}" if slot in shown else "is a black screen")
        for slot, region in zip(slots, regions, strict=True)
    ]
    count, described = _COUNTS.get(len(slots), len(slots)), f"{', '.join(clauses[:-1])}, and {clauses[-1]}"
    return (
        f"A multi-view video shows that a robot {{instruction}} The video is split into {count} views: "
        f"{described[0].upper()}{described[1:]}. The robot {{instruction}}"
    )


def _region(slot: Slot) -> str:
    def word(start: float, size: float, words: tuple[str, str, str]) -> str:
        at_start, at_end = start < 0.01, start + size > 0.99
        return "" if at_start and at_end else words[0 if at_start else 2 if at_end else 1]

    down = word(slot.top, slot.height, ("top", "middle", "bottom"))
    return "-".join(filter(None, [down, word(slot.left, slot.width, ("left", "center", "right"))]))


def _label(view: View) -> str:
    if view.label:
        return view.label
    words = regex.findall(r"[\p{L}\p{M}\p{N}]+", view.name.lower())
    return " ".join([*(word for word in words if word not in ("cam", "camera", "image", "images", "rgb")), "camera"])
