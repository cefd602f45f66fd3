"""Turn YAML files, names and overrides into validated recipes, whose paths are absolute and hold no credentials."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer

from cotrain import limits
from cotrain.errors import CotrainError, listing, nearest
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.section import Section, plain

_CREDENTIAL = re.compile(
    r"""(?<!github)://[^/:]*:(?!\d+(/|$)|:/)[^@]*@  # a password, which may hold a slash; not a port or a repository
    | \b(https?|s3a?|gs)://[^/]*@                   # a token in place of a user
    | ://.*\?[\w.-]+=                               # a signed query""",
    re.VERBOSE | re.IGNORECASE,
)

# PyYAML's composer in Python, which can be checked as it goes, over its parser in C where that is there.
_BASES: Any = (Composer, yaml.CSafeLoader) if yaml.__with_libyaml__ else (yaml.SafeLoader,)
_PLAIN_SCALARS = {
    "int": r"[-+]?(0|[1-9][0-9]*)$",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$",
    "timestamp": r"(?!)",
}

log = logging.getLogger(__name__)

HUB_PREFIX = "hf://"

_PACKAGE = Path(__file__).parent.parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or clone

# An override of one of these replaces the other.
_ALTERNATIVES = (("batch_size", "global_batch_size"), ("batches_per_epoch", "passes_per_epoch"))

MixtureLike = Mixture | Mapping[str, Any] | str | os.PathLike[str]
EmbodimentLike = Embodiment | Mapping[str, Any] | str | os.PathLike[str]


def refuse_credentials(address: str) -> None:
    if any(map(_CREDENTIAL.search, re.split(r"::(?=[\w+]+://)", address))):  # each link of a chain
        raise CotrainError(
            f"an address that starts with {address.partition('://')[0]}:// holds a password, a token or a query.",
            "Remove that. Give credentials in the environment, or in fsspec's configuration.",
        )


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


def is_dataset_file(path: Path) -> bool:
    """Whether a file is a dataset in itself, and so no recipe."""
    return path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet", ".tar", ".h5", ".hdf5")


def builtin_embodiments() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "embodiments").glob("*.yaml"))


def load_embodiment(source: EmbodimentLike, base: Path | None = None) -> Embodiment:
    """From a built-in name, a file, or the recipe's own keys. Relative paths start from `base`."""
    if isinstance(source, Embodiment) and source.extends is None:
        return source
    keys, origin = _embodiment_keys(plain(source), base or Path.cwd(), depth=0)
    return Embodiment.parse(keys, origin)


def _embodiment_keys(source: Any, base: Path, depth: int) -> tuple[dict[str, Any], object]:
    origin: object = "embodiment"
    if isinstance(source, str):
        origin = path = _embodiment_file(source, base)
        source, base = {"name": path.stem, **_read_mapping(path)}, path.parent
    if not isinstance(source, dict):
        raise CotrainError(f"embodiment: {source!r} is not a built-in name, a file or a mapping.", "Give one of those.")
    keys = {key: value for key, value in source.items() if key != "extends"}
    if source.get("extends") is None:
        return keys, origin
    if depth > limits.RECIPE_DEPTH:
        raise CotrainError(
            f"{origin}: `extends` goes round in a circle.", "Make it end at a recipe that extends nothing."
        )
    return {**_embodiment_keys(source["extends"], base, depth + 1)[0], **keys}, origin


def _embodiment_file(name: str, base: Path) -> Path:
    builtins = builtin_embodiments()
    if name in builtins:
        return CONFIGS / "embodiments" / f"{name}.yaml"
    path = Path(_absolute(name, base))
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, this never raises
        raise CotrainError(
            f"embodiment {name!r} is not a built-in, and {path} is not a file.",
            f"Did you mean {nearest(name, builtins)!r}? Built-ins: {listing(builtins)}.",
        )
    return path


def load_mixture(source: MixtureLike | None, overrides: Mapping[str, Any] | None = None) -> Mixture:
    """From a recipe file, a dataset's folder or address, or the recipe's own keys.

    An override of a section changes only the keys it names. Its relative paths start from the working folder.
    """
    origin: object = "recipe"
    keys, base = plain(source or {}), Path.cwd()
    if isinstance(keys, str):
        refuse_credentials(origin := keys)
        path = Path(_absolute(keys, base))
        if "://" in keys and keys.lower().endswith((".yaml", ".yml")):
            raise CotrainError("a recipe must be a local file.", "Download it; its datasets may stay.", file=keys)
        if "://" in keys or os.path.isdir(path) or is_dataset_file(path):  # noqa: PTH112
            keys = {"datasets": [keys]}
        else:
            keys, base = _read_mapping(path), path.parent
    try:
        if not isinstance(keys, dict):
            raise CotrainError("expected a file, a dataset folder or a mapping of recipe keys.")
        keys, changes = _migrated(keys), _migrated(plain(overrides or {}))
        # What is replaced outright may name files and variables that exist only on another machine.
        keys = {key: value for key, value in keys.items() if isinstance(changes.get(key, {}), dict)}
        keys = _anchored({key: value for key, value in keys.items() if not _is_empty_section(key, value)}, base)
        for one, other in (order for pair in _ALTERNATIVES for order in (pair, pair[::-1])):
            if changes.get(one) is not None:
                keys.pop(other, None)
        keys = _anchored(_merged(keys, changes, "") if changes else keys, Path.cwd())
    except CotrainError as error:
        raise error.within(origin) from None
    return Mixture.parse(keys, origin)


def _migrated(keys: dict[str, Any]) -> dict[str, Any]:
    """Version 1 of the recipe has two keys that are no longer written."""
    keys = dict(keys)
    if keys.pop("sampling", None):
        log.warning("`sampling` has no effect, as every window is shuffled on its own. Remove it.")
    if "visit_memory_mb" in keys:
        log.warning("`visit_memory_mb` is now called `frame_cache_mb`. Rename it.")
        keys.setdefault("frame_cache_mb", keys.pop("visit_memory_mb"))
    return keys


def _is_empty_section(key: str, value: Any) -> bool:
    """As YAML reads a section whose lines are all commented out."""
    return value is None and key in Mixture.model_fields and isinstance(Mixture.model_fields[key].default, Section)


def _read_mapping(path: Path) -> dict[str, Any]:
    keys = read_yaml(path)
    if not isinstance(keys, dict):
        raise CotrainError(
            f"a recipe is a mapping of keys, but this file holds {repr(keys)[:60]}.", "See the docs.", file=path
        )
    return keys


def _merged(keys: Any, changes: Any, prefix: str) -> Any:
    """Sections merge key by key, and {1: ...} changes the second item of a list. Anything else is replaced."""
    if not isinstance(changes, dict) or prefix.endswith((".schedule", ".paraphrases", ".keep_ranges")):
        return changes
    if isinstance(keys, list) and all(str(key).isdigit() for key in changes):
        items = list(keys)
        for key, change in changes.items():
            if int(key) >= len(items):
                raise CotrainError(f"{prefix[1:]}.{key}: there are only {len(items)} entries.", "Count from 0.")
            items[int(key)] = _merged(items[int(key)], change, f"{prefix}.{key}")
        return items
    keys = keys if isinstance(keys, dict) else {}
    return {**keys, **{key: _merged(keys.get(key), change, f"{prefix}.{key}") for key, change in changes.items()}}


def _anchored(keys: dict[str, Any], base: Path) -> dict[str, Any]:
    """Make every path absolute. Values of the wrong type are left for validation to describe."""
    keys = dict(keys)
    if isinstance(keys.get("datasets"), list):
        keys["datasets"] = [_anchored_entry(entry, base) for entry in keys["datasets"]]
    if isinstance(keys.get("tokenizer"), str):
        keys["tokenizer"] = folder_or_name(keys["tokenizer"], base)
    if isinstance(stores := keys.get("precomputed"), dict):
        keys["precomputed"] = stores | {
            key: (folder_or_name if str(key).endswith("encoder") else path_or_address)(value, base)
            for key, value in stores.items()
            if isinstance(value, str) and value
        }
    for key in ("shared_cache", "fine_tune_from"):
        if isinstance(keys.get(key), str) and keys[key]:
            keys[key] = path_or_address(keys[key], base)
    if isinstance(statistics := keys.get("statistics"), dict) and isinstance(statistics.get("file"), str):
        keys["statistics"] = {**statistics, "file": path_or_address(statistics["file"], base)}
    return keys


def _anchored_entry(entry: Any, base: Path) -> Any:
    entry = {"path": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        return entry
    entry = dict(entry)
    for key in (
        "path",
        "statistics",
        "paraphrases",
        "keep_ranges",
        "episodes",
        "exclude_episodes",
        "validation_episodes",
    ):
        value = entry.get(key)
        if key.endswith("episodes") and isinstance(value, str) and re.fullmatch(r"\d+:\d+", value):
            entry[key] = [value]
        elif isinstance(value, str) and value:
            entry[key] = path_or_address(value, base)
        elif key == "path" and type(value) is int:
            entry[key] = _absolute(str(value), base)
    if isinstance(entry.get("annotations"), list):
        entry["annotations"] = [_anchored_annotation(item, base) for item in entry["annotations"]]
    if entry.get("embodiment") is not None:
        entry["embodiment"] = plain(load_embodiment(entry["embodiment"], base))
    return entry


def _anchored_annotation(item: Any, base: Path) -> Any:
    if isinstance(item, dict) and isinstance(item.get("files"), str):
        return item | {"files": path_or_address(item["files"], base)}
    return path_or_address(item, base) if isinstance(item, str) else item


def folder_or_name(text: str, base: Path) -> str:
    """Of a model: its absolute path, or else its name on the hub."""
    folder = _absolute(text, base)
    return folder if text.startswith((".", "~", "/")) or os.path.exists(folder) else _expanded(text)  # noqa: PTH110


def path_or_address(text: str, base: Path) -> str:
    """An address, or an absolute path."""
    return expanded if "://" in (expanded := _expanded(text)) else _absolute(text, base)


def _absolute(text: str, base: Path) -> str:
    return str(base / os.path.expanduser(_expanded(text)))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def _expanded(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise CotrainError(f"{text!r} needs the environment variable {match[1]}, which is not set.", "Export it.")
        return os.environ[match[1]]

    refuse_credentials(text)
    if "\0" in text:
        raise CotrainError(f"{text!r} holds a NUL character.", "Remove it.")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise CotrainError(f"{text!a} cannot be a file name in {error.encoding}.", "Set PYTHONUTF8=1.") from None
    refuse_credentials(expanded := re.sub(r"\$\{(\w+)\}", value, text))
    return expanded
