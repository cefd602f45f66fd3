"""Which datasets show the same embodiment, and the id that each embodiment gets."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from cotrain.cache import digest
from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.loading import load_embodiment
from cotrain.recipe.robot import stable_id
from cotrain.recipe.section import plain


def embodiment_identity(dataset: BoundDataset) -> str:
    """Equal for datasets of one embodiment. Inferred ones are the same if all that can be seen of them is."""
    embodiment, columns = dataset.robot.embodiment, dataset.schema.columns
    if (written := dataset.entry.embodiment) is not None:
        # Recipes written in place with no name may be different robots, however alike their widths.
        is_nameless = isinstance(written, Embodiment) and "name" not in written.model_fields_set
        return digest(plain(written)) if is_nameless else unicodedata.normalize("NFC", embodiment.name)
    parts = [(part.name, part.width) for part in (*embodiment.state, *embodiment.action)]
    names = [columns[column].dimension_names for column in dataset.robot.column_widths]
    return digest(embodiment.name, parts, names, sorted(view.name for view in embodiment.listed_views))


def with_ids(datasets: Sequence[BoundDataset]) -> list[BoundDataset]:
    """Give an id to each embodiment that has none."""
    taken = {dataset.robot.embodiment.id for dataset in datasets if dataset.robot.embodiment.id is not None}
    ids: dict[str, int] = {}
    for identity in sorted(
        {embodiment_identity(dataset) for dataset in datasets if dataset.robot.embodiment.id is None}
    ):
        ids[identity] = stable_id(identity, {*taken, *ids.values()})
    return [
        with_id(dataset, ids[embodiment_identity(dataset)]) if dataset.robot.embodiment.id is None else dataset
        for dataset in datasets
    ]


def with_id(dataset: BoundDataset, number: int) -> BoundDataset:
    if dataset.robot.embodiment.id == number:
        return dataset  # and with it what has been learnt of its cameras
    embodiment = dataset.robot.embodiment.with_changes(id=number)
    return replace(dataset, robot=dataset.robot.with_changes(embodiment=embodiment))


def has_own_id(dataset: BoundDataset) -> bool:
    """Whether the recipe gives it one."""
    entry = dataset.entry
    return entry.embodiment_id is not None or (
        entry.embodiment is not None and load_embodiment(entry.embodiment).id is not None
    )
