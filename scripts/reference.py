"""JSON Schemas of the two recipes, for editors. `python -m cotrain.tools.schemas` rewrites configs/schemas."""

import json
from typing import Any

from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.loading import CONFIGS
from cotrain.recipe.mixture import Mixture


def recipe_schemas() -> dict[str, dict[str, Any]]:
    """By file name."""
    return {
        f"{model.__name__.lower()}.schema.json": {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            **model.model_json_schema(),
        }
        for model in (Mixture, Embodiment)
    }


if __name__ == "__main__":
    for name, schema in recipe_schemas().items():
        (CONFIGS / "schemas" / name).write_text(json.dumps(schema, indent=1) + "\n", encoding="utf-8")
