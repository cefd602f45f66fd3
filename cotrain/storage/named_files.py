"""The small files that a recipe names, on disk or at an address."""

from pathlib import Path
from typing import Any

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.recipe.loading import HUB_PREFIX
from cotrain.recipe.yaml_files import parse_yaml_file, read_yaml
from cotrain.storage.addresses import is_remote, object_store_at, split
from cotrain.storage.file import File, Missing
from cotrain.storage.folder import local_file
from cotrain.storage.retrying import RETRY_S


def named_file(address: str, retry_seconds: float = RETRY_S) -> File:
    if not is_remote(address):
        return local_file(Path(address))
    if address.startswith(HUB_PREFIX):
        from cotrain.storage.hub import hub_file  # slow to import

        return hub_file(address, retry_seconds)
    folder, name = split(address)
    return object_store_at(folder, retry_seconds).held().file(name)


def read_named_yaml(address: str, retry_seconds: float = RETRY_S) -> Any:
    if not is_remote(address):
        return read_yaml(Path(address))
    try:
        content = named_file(address, retry_seconds).read_with(lambda file: file.read(limits.RECIPE_BYTES + 1) or b"")
    except Missing:
        raise CotrainError("there is no such file.", "Check the address.", file=address) from None
    return parse_yaml_file(content, address)
