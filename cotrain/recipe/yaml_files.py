"""Read YAML safely, within the limits on size, nesting and alias expansion."""

import re
from pathlib import Path
from typing import Any

import yaml

from cotrain import limits
from cotrain.errors import CotrainError

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_SCALARS = {
    "int": r"[-+]?(0|[1-9][0-9]*)$",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$",
    "timestamp": r"(?!)",
}


class _Loader(_SafeLoader):
    """YAML 1.1 reads 10:20 as 620, 017 as 15 and 2024_01_31 as a number. They stay text, for the models to read."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, re.compile(_PLAIN_SCALARS.get(tag.rpartition(":")[2], pattern))) for tag, pattern in resolvers]
    for first, resolvers in _SafeLoader.yaml_implicit_resolvers.items()
}


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(limits.RECIPE_BYTES + 1)
    except OSError as error:
        raise CotrainError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > limits.RECIPE_BYTES:
        raise CotrainError(
            f"{path}: larger than the limit of {limits.RECIPE_BYTES // limits.MIB} MiB for a recipe. "
            "Name many datasets with a glob, and runs of episodes as 'START:STOP'."
        )
    return parse_yaml(content, path)


def parse_yaml(content: bytes | str, origin: object) -> Any:
    try:
        _check_size(content, origin)
        _check_keys(yaml.compose(content, _Loader), origin)
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the rest from a tag that does not fit
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise CotrainError(f"{origin}: not valid YAML: {cause}. Save it as UTF-8, indented with spaces.") from None


def _check_size(content: bytes | str, origin: object) -> None:
    """Count values from parser events, as building them is what would exhaust memory."""
    anchored: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            anchored[event.anchor] = limits.RECIPE_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(unclosed) > limits.RECIPE_DEPTH:
            raise CotrainError(f"{origin}: nested deeper than the limit of {limits.RECIPE_DEPTH} levels. Flatten it.")
        if values > limits.RECIPE_VALUES:
            raise CotrainError(
                f"{origin}: its aliases expand past the limit of {limits.RECIPE_VALUES:,} values. Use fewer of them."
            )


def _check_keys(node: yaml.Node | None, origin: object, depth: int = 0) -> None:
    """YAML would let the second of two equal keys win without a word."""
    if depth > limits.RECIPE_DEPTH:
        raise CotrainError(f"{origin}: its aliases nest past the limit of {limits.RECIPE_DEPTH} levels. Flatten it.")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, origin, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, item in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise CotrainError(f"{origin}, line {line}: the key {key.value!r} appears twice. Keep one.")
                seen.add(key.value)
            _check_keys(item, origin, depth + 1)
