"""`fine_tune_from`: take from an earlier run all that its model relies on, and refuse what contradicts it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from cotrain.arrays import flattened
from cotrain.artifacts.state import SavedProcessor
from cotrain.artifacts.statistics import Owner, StatisticsSet, StatisticsSets, read_stored, sets_in_state
from cotrain.cache import cache_folder, digest
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset, has_own_id
from cotrain.mixture.extras import FPS
from cotrain.mixture.statistics import pinned_digest, pinned_file
from cotrain.output import write_text
from cotrain.recipe.embodiment import Embodiment, Robot
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.sample_format import SampleFormat
from cotrain.sampling.shapes import Shape
from cotrain.steps.base import Chain
from cotrain.steps.normalize import Statistics, dimension_modes
from cotrain.steps.space import KINDS, ByPart
from cotrain.text.tokenizer import FILE_NAME, Tokenizer, load_tokenizer

# What a model relies on. The rest, such as the augmentation, is each run's own.
_INHERITED = (
    *("max_state_dim", "max_action_dim", "lapa_embodiment_id", "dream_embodiment_id", "formalize_language"),
    *("window.blocks", "window.block_steps", "window.frame_stride", "window.rate", "window.history", "window.goal"),
    *("video.height", "video.width", "video.crop", "video.tile", "text.lowercase"),
    *("text.length", "text.pad_token", "text.default_instruction", "text.negative_prompt"),
)
_SHAPE_KEYS = ("video.height", "video.width", "window.blocks")
_BLOCK_KEYS = ("window.blocks", "window.block_steps", "window.frame_stride")


@dataclass(frozen=True)
class EarlierRun:
    path: str
    processors: list[SavedProcessor]
    statistics: StatisticsSets
    tokenizer: Tokenizer

    @classmethod
    def read(cls, given: str) -> Self:
        from cotrain.artifacts.checkpoint import stored_processor  # torch

        path, stored = read_stored(Path(given))
        if stored.get("format") == "cotrain.processor":
            saved = SavedProcessor.read(stored, path)
            owner = Owner("", saved.robot.embodiment.name, saved.robot.embodiment)
            sets = StatisticsSets([StatisticsSet(owner, saved.statistics)])
            return cls(given, [saved], sets, load_tokenizer(Path(path).parent))
        if "processors" not in stored:
            advice = "Name a checkpoint of cotrain or a saved processor. Others' statistics go in `statistics.file`."
            raise CotrainError("holds no processor to fine-tune from.", advice, file=path)
        processors = [SavedProcessor.read(one, path) for one in stored["processors"].values()]
        return cls(given, processors, sets_in_state(stored, path), stored_processor(stored, 0, path)[1])

    def robots(self, name: str) -> list[Robot]:
        return [saved.robot for saved in self.processors if saved.robot.embodiment.name == name]

    def refuse_other_robots(
        self, datasets: Sequence[BoundDataset], recipes: Sequence[Mixture], statistics: Sequence[Statistics]
    ) -> None:
        """A dataset whose embodiment the model knows must mean the same by it as one of those did."""
        for dataset, recipe, numbers in zip(datasets, recipes, statistics, strict=True):
            embodiment = dataset.robot.embodiment
            is_named = dataset.entry.embodiment is not None
            known = [
                saved
                for saved in self.processors
                if saved.robot.embodiment.name == embodiment.name
                and (is_named or saved.robot.embodiment.id == embodiment.id)
            ]
            pin = (
                pinned_digest(numbers)
                if recipe.statistics.file and not dataset.borrows_statistics and pinned_file(dataset, recipe)
                else None
            )
            differences = min((list(_differences(saved, dataset, recipe, pin)) for saved in known), key=len, default=[])
            if dataset.borrows_statistics and not known and not any(_lends(one, dataset) for one in datasets):
                cause = f"neither it nor the mixture has the real {embodiment.name!r}, for {dataset.name}'s statistics."
                raise CotrainError(
                    cause, "Add a real dataset of that embodiment.", file=self.path, dataset=dataset.name
                )
            if differences:
                raise CotrainError(
                    f"the model knows {embodiment.name!r} with another {listing(differences)} than {dataset.name} has.",
                    "Make them agree. For a new robot, give the embodiment another `name` and `id`.",
                    file=self.path,
                    dataset=dataset.name,
                )


def load_recipe(source: MixtureLike | None, overrides: Mapping[str, Any] | None = None) -> Mixture:
    """As `load_mixture`, with the keys that `fine_tune_from` gives filled in."""
    recipe = load_mixture(source, overrides)
    if not recipe.fine_tune_from:
        return recipe
    earlier = EarlierRun.read(recipe.fine_tune_from)
    then = max((saved.sample_format for saved in earlier.processors), key=_shape)
    written = flattened(recipe.model_dump(exclude_unset=True))
    # By shape, each dataset is compared with its own. Offsets take the place of blocks.
    free = {*_SHAPE_KEYS} & written.keys() if recipe.batching == "by_shape" else set()
    free |= {*_BLOCK_KEYS} if recipe.window.offsets else set()
    inherited = [key for key in _INHERITED if key not in free]
    clashes = [
        f"`{key}` is {json.dumps(written[key])}, and was {json.dumps(attrgetter(key)(then))}"
        for key in inherited
        if key in written and written[key] != attrgetter(key)(then)
    ]
    if "tokenizer" in written and _vocabulary(load_tokenizer(recipe.tokenizer)) != _vocabulary(earlier.tokenizer):
        clashes.append("`tokenizer` has another vocabulary")
    spaces = {key: getattr(then, key) for key in ("state_space", "action_space")}
    for key, known in spaces.items():  # a new robot may add places
        given = getattr(recipe, key)
        if given and (not known or known | given != given | known):
            clashes.append(f"`{key}` moves parts, and was {json.dumps(known)}")
    if clashes:
        cause = f"the recipe contradicts this run: {'; '.join(clashes)}."
        raise CotrainError(cause, "Remove those keys, or `fine_tune_from`.", file=earlier.path)

    usual = Shape(*(attrgetter(key)(recipe if key in free else then) for key in _SHAPE_KEYS))
    rates, shapes = _known_rates(recipe, earlier), _known_shapes(recipe, earlier, usual)
    entries = {number: rates.get(number, {}) | shapes.get(number, {}) for number in rates | shapes}
    keys: dict[str, Any] = {"datasets": entries, **spaces, **({"batching": "by_shape"} if shapes else {})}
    for key in inherited:
        section, _, name = key.rpartition(".")
        (keys.setdefault(section, {}) if section else keys)[name] = attrgetter(key)(then)
    if "text.strings" not in written:
        keys["text"]["strings"] = then.text.strings
    if earlier.processors[0].gives_fps and FPS not in recipe.extras:
        keys["extras"] = [*recipe.extras, FPS]
    if "transforms" not in written:
        keys["transforms"] = then.transforms
    if "tokenizer" not in written:
        keys["tokenizer"] = _tokenizer_folder(earlier.tokenizer)
    return load_mixture(recipe, keys)


def _known_rates(recipe: Mixture, earlier: EarlierRun) -> dict[int, Any]:
    """Overrides for the entries that set no rate, and whose robot the model knows at just one."""
    changes = {}
    for number, entry in enumerate(recipe.datasets):
        rates = {robot.steps_per_second for robot in earlier.robots(getattr(entry.embodiment, "name", ""))}
        if len(rates) == 1 and entry.rate is None and entry.frame_stride is None:
            changes[number] = {"rate": rates.pop()}
    return changes


def _shape(form: SampleFormat) -> Shape:
    return Shape(form.video.height, form.video.width, form.window.blocks)


def _known_shapes(recipe: Mixture, earlier: EarlierRun, usual: Shape) -> dict[int, Any]:
    """Likewise for those that set no shape, and whose robot the model knows at one of its own."""
    changes = {}
    for number, entry in enumerate(recipe.datasets):
        name = getattr(entry.embodiment, "name", "")
        known = [one for one in earlier.processors if one.robot.embodiment.name == name]
        named = zip(earlier.statistics.all, earlier.processors, strict=True)
        own = [one for its, one in named if its.owner.name == (entry.name or Path(entry.path).name)]
        shapes = {_shape(one.sample_format) for one in own if one in known or not name} or {
            _shape(one.sample_format) for one in known
        }
        if len(shapes) == 1 and usual not in shapes and not (entry.video or entry.window or recipe.window.offsets):
            height, width, blocks = shapes.pop()
            changes[number] = {"video": {"height": height, "width": width}, "window": {"blocks": blocks}}
    return changes


def _lends(real: BoundDataset, dream: BoundDataset) -> bool:
    return real.robot.embodiment.name == dream.robot.embodiment.name and not real.borrows_statistics


def _differences(saved: SavedProcessor, dataset: BoundDataset, recipe: Mixture, pin: str | None) -> Iterator[str]:
    known = saved.robot
    then, now = known.embodiment, dataset.robot.embodiment
    if _shape(saved.sample_format) != _shape(recipe) and not recipe.window.offsets:
        yield f"canvas or number of blocks ({_shape(saved.sample_format)})"
    if pin not in (None, pinned_digest(saved.statistics.arrays())):
        yield "scale, which `statistics.file` pins,"
    if then.id != now.id and has_own_id(dataset):
        yield f"id ({then.id})"
    if abs(known.steps_per_second / dataset.robot.steps_per_second - 1) > 0.002:
        yield f"rate ({known.steps_per_second:g})"
    if then.slots != now.slots:
        yield "layout"
    elif known.cameras == dataset.robot.cameras and then.prompt != now.prompt:
        yield "prompt"
    if not dataset.ordinary_spans.any():
        return
    chain = Chain.bind(then)
    kinds = KINDS[1:] if dataset.borrows_statistics else KINDS
    parts = [[(kind, name) for kind in kinds for name in one.output[kind]] for one in (chain, dataset.chain)]
    if parts[0] != parts[1] or then.aheads != now.aheads or not dataset.chain.parts_alike(chain).issuperset(parts[0]):
        yield "state, action or steps"
    elif any(_modes(chain, then)[kind] != _modes(dataset.chain, now)[kind] for kind in kinds):
        yield "normalisation"


def _modes(chain: Chain, embodiment: Embodiment) -> ByPart[tuple[str, ...]]:
    return dimension_modes(chain.output, embodiment.normalize)


def _vocabulary(tokenizer: Tokenizer) -> object:
    return json.loads(tokenizer.definition)["model"].get("vocab")


def _tokenizer_folder(tokenizer: Tokenizer) -> Path:
    """A recipe names its tokenizer by a folder, and a checkpoint holds it inside."""
    folder = cache_folder() / "tokenizers" / digest(tokenizer.definition)
    if not (folder / FILE_NAME).is_file():
        write_text(folder / FILE_NAME, tokenizer.definition.decode())
    return folder
