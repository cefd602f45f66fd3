"""Read YAML safely, within the limits on size, nesting and alias expansion."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer

from cotrain import limits
from cotrain.errors import CotrainError

# PyYAML's composer in Python, which can be checked as it goes, over its parser in C where that is there.
_BASES: Any = (Composer, yaml.CSafeLoader) if yaml.__with_libyaml__ else (yaml.SafeLoader,)
_PLAIN_SCALARS = {
    "int": r"[-+]?(0|[1-9][0-9]*)$",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$",
    "timestamp": r"(?!)",
}


class _Loader(*_BASES):  # type: ignore[misc]
    """Refuses what is past the limits before aliases are expanded, as that is what would exhaust memory."""

    # YAML 1.1 reads 10:20 as 620, 017 as 15 and 2024_01_31 as a number. They stay text, for the models to read.
    yaml_implicit_resolvers: ClassVar = {
        first: [(tag, re.compile(_PLAIN_SCALARS.get(tag.rpartition(":")[2], pattern))) for tag, pattern in resolvers]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, content: bytes | str, origin: object) -> None:
        _BASES[-1].__init__(self, content)
        self.anchors: dict[str, yaml.Node] = {}
        self._origin, self._depth = origin, 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # of each finished collection: its values and levels

    def compose_node(self, parent: yaml.Node | None, index: object) -> yaml.Node:
        if self.check_event(yaml.AliasEvent, yaml.ScalarEvent):
            return super().compose_node(parent, index)
        self._depth += 1
        self._check_extent(0, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        children = node.value
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)
            children = [child for pair in node.value for child in pair]
        endless = (limits.RECIPE_VALUES, 0)  # an alias inside its own anchor
        extents = [(1, 0) if isinstance(one, yaml.ScalarNode) else self._extents.get(one, endless) for one in children]
        extent = 1 + sum(values for values, _ in extents), 1 + max((levels for _, levels in extents), default=0)
        self._check_extent(*extent)
        self._extents[node] = extent
        return node

    def _check_extent(self, values: int, levels: int) -> None:
        if levels > limits.RECIPE_DEPTH:
            cause = f"nested deeper than the limit of {limits.RECIPE_DEPTH} levels."
            raise CotrainError(cause, "Flatten it.", file=self._origin)
        if values > limits.RECIPE_VALUES:
            cause = f"its aliases expand past the limit of {limits.RECIPE_VALUES:,} values."
            raise CotrainError(cause, "Use fewer of them.", file=self._origin)

    def _check_keys(self, mapping: yaml.MappingNode) -> None:
        """YAML would let the second of two equal keys win without a word."""
        seen = set()
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    cause = f"the key {key.value!r} appears twice."
                    raise CotrainError(cause, "Keep one.", file=self._origin, line=key.start_mark.line + 1)
                seen.add(key.value)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(limits.RECIPE_BYTES + 1)
    except OSError as error:
        raise CotrainError(f"cannot be read ({error.strerror}).", "Check the path.", file=path) from None
    return parse_yaml_file(content, path)


def parse_yaml_file(content: bytes, path: object) -> Any:
    """`content` need be no longer than one byte past the limit."""
    if len(content) > limits.RECIPE_BYTES:
        raise CotrainError(
            f"larger than the limit of {limits.RECIPE_BYTES // limits.MIB} MiB for a recipe.",
            "Name many datasets with a glob, and runs of episodes as 'START:STOP'.",
            file=path,
        )
    return parse_yaml(content, path)


def parse_yaml(content: bytes | str, origin: object) -> Any:
    try:
        return _Loader(content, origin).get_single_data()
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the rest from a tag that does not fit
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise CotrainError(f"{origin}: not valid YAML: {cause}.", "Save it as UTF-8, indented with spaces.") from None
