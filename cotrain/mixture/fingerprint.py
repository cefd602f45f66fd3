"""The fingerprint, which says what stream a mixture gives.

It holds every recipe key but those listed here, and facts about the data. A key at its default is left out, so a key
that a later release adds changes no stored fingerprint.
"""

import ast
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from cotrain.arrays import evenly, flattened
from cotrain.cache import Arrays, cached, digest
from cotrain.errors import DataFault
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.extras import MADE_EXTRAS
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.statistics import pinned_digest, pinned_file
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import DatasetEntry, Mixture
from cotrain.sampling.sampler import Schedule, knots, shares_at
from cotrain.text.prompts import NEGATIVE_PROMPT, template_of
from cotrain.text.tokenizer import Tokenizer

# These leave every training sample as it is.
_HARMLESS: dict[str, Any] = {
    **dict.fromkeys(("version", "num_workers", "frame_cache_mb", "pin_memory", "on_error"), True),
    **dict.fromkeys(("batch_size", "global_batch_size", "batches_per_epoch", "passes_per_epoch"), True),
    **dict.fromkeys(("allow_changed_resume", "shared_cache"), True),
}
# These enter by what comes of them, so that files may move.
_BY_RESULT: dict[str, Any] = {
    **dict.fromkeys(("datasets", "tokenizer", "fine_tune_from", "size_temperature", "has_real_action_as_column"), True),
    "precomputed": True,
    "validation": {"fraction", "spread", "max_windows", "loaders"},
    "statistics": {"file", "memory_mb", "allow_mismatch"},
}
_ENTRY_BY_RESULT = {
    *("path", "name", "revision", "embodiment", "embodiment_id", "instance", "weight", "schedule", "statistics"),
    *("episodes", "exclude_episodes", "validation_episodes", "rate", "resample_deltas"),
    *("exclude_paths", "where", "skip_idle", "paraphrases", "stream", "train_on_splits", "trust_video_times"),
    *("annotations", "keep_ranges", "where_rows"),
}
_EMBODIMENT_BY_RESULT: dict[str, Any] = {
    **dict.fromkeys(("version", "extends", "name", "instructions", "state", "action"), True),
    "normalize": {"full_reach"},
}

SHARES_FACT = "share by position"
_LONGEST_SHARES = 200  # characters
_TEXTS_TOKENIZED = 16
_MOST_DIFFERENCES = 12


def fingerprint(mixture: BoundMixture, tokenizer: Tokenizer) -> dict[str, str]:
    """All that decides a sample, by name. No path is in it, so a dataset may move."""
    recipe = mixture.recipe
    facts: dict[str, Any] = {
        **recipe.model_dump(mode="json", exclude=_HARMLESS | _BY_RESULT, exclude_defaults=True),
        "has_real_action_as_column": recipe.has_real_action_as_column,
        "extras": _extra_columns(list(recipe.extras)),
        "tokenizer": digest(tokenizer.encode(NEGATIVE_PROMPT)[0]),
        "number of datasets": len(mixture.datasets),
        **mixture.store_facts,
    }
    shares = shares_facts(mixture.weights)
    for number, (dataset, statistics) in enumerate(zip(mixture.datasets, mixture.statistics, strict=True)):
        facts[f"datasets.{number}"] = {
            SHARES_FACT: shares[number],
            **_dataset_facts(dataset),
            "token ids": _tokens_digest(dataset, tokenizer),
            "pinned statistics": pinned_digest(statistics) if pinned_file(dataset, recipe) else None,
        }
    return {key: str(value) for key, value in flattened(facts).items()}


def shares_facts(weights: Sequence[Schedule]) -> list[str]:
    """For each dataset."""
    positions = knots(weights)
    rounded = ([round(share, 9) for share in own.tolist()] for own in shares_at(weights, positions).T)
    return [shares_fact(json.dumps(dict(zip(positions, own, strict=True)))) for own in rounded]


def shares_fact(shares_json: str) -> str:
    """Every dataset's has every schedule's positions, so long ones would grow with the square of their number."""
    return shares_json if len(shares_json) <= _LONGEST_SHARES else digest(shares_json)


def parts_fact(embodiment: Embodiment) -> str:
    """What each part means. Where it is found is a fact of its own."""
    found_by = {"column", "slice", "aliases", "width"}
    parts = (*embodiment.state, *embodiment.action)
    return json.dumps([part.model_dump(mode="json", exclude=found_by, exclude_defaults=True) for part in parts])


def choice_facts(dataset: BoundDataset, held_out: np.ndarray) -> dict[str, str]:
    """`held_out` is bool [E]."""
    index = dataset.index
    barred = [part for episode in sorted(index.barred_starts) for part in (episode, index.barred_starts[episode])]
    choice = digest(index.ids, index.lengths, held_out, *barred)
    return {"held-out episodes": str(held_out.sum()), "choice of episodes": choice}


def differences(saved: Mapping[str, str], current: Mapping[str, str]) -> str:
    """A line for each; empty if there are none."""
    lines = []
    saved = {**saved, "extras": str(_extra_columns(ast.literal_eval(saved.get("extras", "[]"))))}
    for key in {**saved, **current}:
        dataset = re.match(r"datasets\.\d+\.", key)
        if dataset and not all(f"{dataset[0]}episodes" in side for side in (saved, current)):
            continue  # their number differs
        if key == "precomputed.text_encoder" and not (key in saved and key in current):
            continue  # a run may take up stored embeddings, or give them up
        then, now = (side.get(key, _defaults().get(key, "null")) for side in (saved, current))
        if then != now:
            lines.append(f"\n  {key}: {' -> '.join(_excerpts(then, now))}")
    rest = [f"\n  and {len(lines) - _MOST_DIFFERENCES} more"] if len(lines) > _MOST_DIFFERENCES else []
    return "".join([*lines[:_MOST_DIFFERENCES], *rest])


def _extra_columns(extras: list[str]) -> list[str]:
    """The others only show what a sample holds already."""
    return [name for name in extras if name not in MADE_EXTRAS]


def _dataset_facts(dataset: BoundDataset) -> dict[str, Any]:
    index, robot = dataset.index, dataset.robot
    entry = dataset.entry.model_dump(
        mode="json", include=DatasetEntry.model_fields.keys() - _ENTRY_BY_RESULT, exclude_defaults=True
    )
    embodiment = robot.embodiment.model_dump(mode="json", exclude=_EMBODIMENT_BY_RESULT, exclude_defaults=True)
    embodiment = {key: value for key, value in embodiment.items() if value != {} or key != "normalize"}
    # Rounded, as their last bits differ between machines; adding zero makes -0.0 into 0.0.
    trial = [(np.round(np.nan_to_num(values), 3) + 0.0).tolist() for values in dataset.chain.trial_values()]
    return {
        **{key: json.dumps(value, sort_keys=True) for key, value in entry.items()},
        "episodes": len(index.ids),
        "steps": int(index.lengths.sum()),
        **choice_facts(dataset, dataset.held_out),
        "instructions": digest(*index.text_arrays),
        "state and action values": digest(index.checksums),
        "pseudo-action values": _values_digest(dataset, dataset.pseudo_action_columns),
        **({"paraphrases": digest(sorted(dataset.paraphrases.items()))} if dataset.paraphrases else {}),
        "rate": robot.steps_per_second,
        "rows in a step": round(dataset.shape.rows_per_step, 9),
        "columns": json.dumps([robot.cameras, robot.state, robot.action]),
        "parts": parts_fact(robot.embodiment),
        "embodiment": {key: json.dumps(value) for key, value in embodiment.items()},
        "results of the steps": digest(trial),
    }


def _tokens_digest(dataset: BoundDataset, tokenizer: Tokenizer) -> str:
    """Of the prompt and some instructions: a tokenizer that has gained words still spells the negative prompt alike."""
    index = dataset.index
    chosen = evenly(len(index.text_offsets) - 1, _TEXTS_TOKENIZED).tolist()
    texts = [text for number in chosen for text in index.texts(number) if text]
    return digest(*(tokenizer.encode(text)[0] for text in (template_of(dataset.robot.embodiment), *texts)))


def _values_digest(dataset: BoundDataset, columns: list[str]) -> str | None:
    """For columns that the index's checksums leave out."""
    index = dataset.index

    def compute() -> Arrays:
        checksums = np.zeros((len(index.ids), len(columns)), np.uint32)
        for episode, found in dataset.reader.whole_episodes(np.flatnonzero(index.lengths), columns):
            if not isinstance(found, DataFault):
                checksums[episode] = [zlib.crc32(found[name].tobytes()) for name in columns]
        return {"checksums": checksums}

    return digest(cached("checksums", digest(index.files_digest, columns), compute)["checksums"]) if columns else None


@cache
def _defaults() -> dict[str, str]:
    defaults = Mixture.model_construct(datasets=()).model_dump(mode="json")
    return {key: str(value) for key, value in flattened(defaults).items()}


def _excerpts(then: str, now: str, most: int = 120) -> tuple[str, str]:
    """Of two long values, the stretch where they part."""
    parting = next((at for at, (one, other) in enumerate(zip(then, now, strict=False)) if one != other), 0)
    start = max(0, parting - most // 2) if max(len(then), len(now)) > most else 0
    lead = "..." if start else ""
    return lead + then[start : start + most], lead + now[start : start + most]
