# For a dataset's `exclude_episodes` in a recipe.
version: 1
datasets:
  "painted": [1]
