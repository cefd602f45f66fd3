"""The fingerprint, which says what stream a mixture gives."""

import json
from collections.abc import Mapping
from typing import Any

from cotrain.arrays import flattened
from cotrain.artifacts.processor import StoredStatistics
from cotrain.cache import digest
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.pooling import pinned_file
from cotrain.text.prompts import NEGATIVE_PROMPT
from cotrain.text.tokenizer import Tokenizer

_MOST_DIFFERENCES = 12


def fingerprint(mixture: BoundMixture, tokenizer: Tokenizer) -> dict[str, str]:
    """All that decides a sample, by name. No path is in it, so a dataset may move."""
    recipe = mixture.recipe
    facts: dict[str, Any] = {
        **recipe.sample_format.model_dump(),
        **recipe.model_dump(
            include={
                "seed": True,
                "sampling": {"windows_per_visit", "tile_steps"},
                "statistics": {"share", "per_horizon"},
            }
        ),
        "tokenizer": digest(tokenizer.encode(NEGATIVE_PROMPT)[0]),
        "number of datasets": len(mixture.datasets),
    }
    for number, dataset in enumerate(mixture.datasets):
        index, embodiment = dataset.index, dataset.robot.embodiment
        # Without defaults, so that a key which a later release adds does not change the fingerprint.
        spelt = embodiment.model_dump(mode="json", exclude_defaults=True)
        shares = {f"{at:.0f}": round(float(mixture.shares.at(at)[number]), 9) for at in mixture.shares.positions}
        barred = [part for episode in sorted(index.barred_starts) for part in (episode, index.barred_starts[episode])]
        pinned = StoredStatistics.of(mixture.statistics[number]).model_dump() if pinned_file(dataset, recipe) else None
        facts[f"datasets.{number}"] = {
            "share by position": json.dumps(shares),
            "episodes": len(index.ids),
            "steps": int(index.lengths.sum()),
            "held-out episodes": int(dataset.held_out.sum()),
            "choice of episodes": digest(index.ids, index.lengths, dataset.held_out, *barred),
            "instructions": digest(*index.text_arrays),
            "state and action values": digest(index.checksums),
            "rate": dataset.robot.steps_per_second,
            "pinned statistics": pinned and digest(pinned),
            "columns": json.dumps([dataset.robot.cameras, dataset.robot.state, dataset.robot.action]),
            "embodiment": {
                key: json.dumps(spelt.get(key))
                for key in ("id", "views", "layout", "prompt", "steps", "normalize", "instance")
            },
        }
    return {key: str(value) for key, value in flattened(facts).items()}


def differences(saved: Mapping[str, str], current: Mapping[str, str]) -> str:
    """A line for each; empty if there are none."""
    lines = [
        f"\n  {key}: {saved[key][:120]} -> {current[key][:120]}"
        for key in saved
        if current.get(key, saved[key]) != saved[key]
    ]
    rest = [f"\n  and {len(lines) - _MOST_DIFFERENCES} more"] if len(lines) > _MOST_DIFFERENCES else []
    return "".join([*lines[:_MOST_DIFFERENCES], *rest])
