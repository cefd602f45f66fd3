"""Recipes: the mixture and the embodiment, as pydantic models and as YAML. Nothing here opens a dataset."""
