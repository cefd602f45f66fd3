"""What DreamZero's own server would do differently from training. It goes by the embodiment's name alone."""

import logging
from collections.abc import Iterator

from cotrain.errors import listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.embodiment import Embodiment, Normalization
from cotrain.recipe.loading import builtin_embodiments, load_embodiment
from cotrain.recipe.mixture import Mixture, Video, Window
from cotrain.steps.relative import RelativeAction
from cotrain.steps.space import KINDS
from cotrain.text.prompts import NEGATIVE_PROMPT, negative_prompt, template_of

log = logging.getLogger(__name__)

# The built-in embodiments of these ids spell out what the server does for the tag of the same name.
_IDS_WITH_A_PROMPT = (17, 22, 24, 26, 27, 32)
_IDS_IN_ITS_CONFIG = (17, 26, 32)


def warn_of_differences(dataset: BoundDataset, recipe: Mixture) -> None:
    if not dataset.robot.action:
        return  # nothing to serve
    ours = dataset.robot.embodiment
    theirs = load_embodiment(ours.name) if ours.name in builtin_embodiments() else None
    if theirs is None or theirs.id not in _IDS_WITH_A_PROMPT:
        differences = [f"has no prompt, layout or action space for the embodiment {ours.name!r}"]
    else:
        differences = [*_prompt(ours, theirs, recipe), *_layout(dataset, theirs, recipe)]
        differences += _action_space(dataset, theirs, recipe)
    if recipe.transforms:
        differences.append(f"cannot apply {listing(entry.transform for entry in recipe.transforms)}")
    if differences := [*differences, *_foreign_steps(dataset)]:
        log.warning(
            "%s: DreamZero's own server %s. Serve it with DreamZeroPolicy, or through its Processor.",
            *(dataset.name, "; it ".join(differences)),
        )


def _prompt(ours: Embodiment, theirs: Embodiment, recipe: Mixture) -> Iterator[str]:
    if template_of(ours).split() != template_of(theirs).split():
        yield f"would use another prompt ({template_of(theirs)[:60]}...)"
    elif recipe.formalize_language or recipe.always_use_default_instruction:
        yield "would use another prompt (the instruction as it is given)"
    if negative_prompt(recipe.text) != NEGATIVE_PROMPT:
        yield "would use another negative prompt"


def _layout(dataset: BoundDataset, theirs: Embodiment, recipe: Mixture) -> Iterator[str]:
    ours, names = dataset.robot.embodiment, [view.name for view in theirs.listed_views]
    shown = [view.name for view, camera in zip(ours.listed_views, dataset.robot.cameras, strict=True) if camera]
    if ours.slots != theirs.slots or (names and shown != names):
        yield f"would use another layout ({theirs.layout}, of {listing(names or ['one view'])})"
    elif any(view.flip or view.rotate or view.resize != "stretch" for view in ours.listed_views):
        yield "would use another layout (each view stretched, and neither flipped nor turned)"
    if recipe.video.crop != Video().crop:
        yield f"would use another layout (each view cropped to {Video().crop})"


def _action_space(dataset: BoundDataset, theirs: Embodiment, recipe: Mixture) -> Iterator[str]:
    if theirs.id not in _IDS_IN_ITS_CONFIG:
        yield f"needs transforms for {theirs.name!r} in conf.yaml, which ships none"
        return
    space, shipped = dataset.chain.output, []
    for kind in KINDS:
        if list(space[kind]) != (names := [part.name for part in getattr(theirs, kind)]):
            shipped.append(f"the {kind} is {listing(names)}")
    relative = [name for step in theirs.steps for name in step.model_dump()["parts"]]
    if {name for name, part in space.action.items() if any(one.relative for one in part.dimensions)} != set(relative):
        shipped.append(f"the relative parts are {listing(relative)}")
    if dataset.robot.embodiment.normalize.model_dump() != Normalization().model_dump():
        shipped.append(f"every part is normalised by {Normalization().default}")
    if recipe.statistics.per_horizon:
        shipped.append("all steps of a block share their statistics")
    if recipe.window.block_steps != Window().block_steps:
        shipped.append(f"a block has {Window().block_steps} actions")
    if shipped:
        yield f"would use another action space (in its shipped conf.yaml, {', and '.join(shipped)})"


def _foreign_steps(dataset: BoundDataset) -> Iterator[str]:
    """It knows whole parts that are relative to the state of the same name, and no other step."""
    entries = zip(dataset.robot.embodiment.steps, dataset.chain.steps, strict=True)
    foreign = [
        entry.step
        for entry, step in entries
        if not isinstance(step, RelativeAction) or step.dims or step.reference or step.frame
    ]
    if any(part.rotation and part.dimensions[0].relative for part in dataset.chain.output.action.values()):
        foreign.append("relative rotations")
    if foreign:
        yield f"cannot undo {listing(foreign)}"
