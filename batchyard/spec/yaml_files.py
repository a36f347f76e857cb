"""Read users' YAML by the rules of YAML 1.2, in which `no` and `12:00:00` are text and `1e-4` is a number."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from batchyard.spec.errors import Problem, Refused

SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
SafeDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
Kinds = Callable[[str], set[Any]]

# The limits on a file with its aliases written out.
_MOST_VALUES, MOST_CHARACTERS, _MOST_DEPTH = 250_000, 20_000_000, 40
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]{1,2}",
    "merge": r"<<",
}


class _Loader(SafeLoader):
    yaml_implicit_resolvers = {
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        return super().construct_mapping(node, deep)


def read_bounded(path: Path) -> bytes:
    """Return a YAML file's bytes, or refuse one that would be too large with its aliases written out."""
    with path.open("rb") as file:
        content = file.read(MOST_CHARACTERS + 1)
    if reason := "is larger than 20 MB" if len(content) > MOST_CHARACTERS else _why_too_large(content):
        raise Refused(Problem(str(path), None, reason, "Keep data in files of its own, and a sweep's rows in a CSV."))
    return content


def _why_too_large(content: bytes) -> str | None:
    # Count the parser's events, since building the nodes of a deep file overflows its stack.
    values = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.AliasEvent):
            more_values, more_characters = sizes.get(event.anchor, (0, 0))
            values, characters = values + more_values, characters + more_characters
        elif isinstance(event, yaml.NodeEvent):
            opened.append((event.anchor, values, characters))
            values, characters = values + 1, characters + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            sizes[anchor] = values - values_before, characters - characters_before
        if len(opened) > _MOST_DEPTH:
            return f"is nested more than {_MOST_DEPTH} levels deep"
        if values > _MOST_VALUES or characters > MOST_CHARACTERS:
            return f"holds over {_MOST_VALUES:,} values or 20 MB of text, with its aliases written out"
    return None


def _as_meant(node: yaml.Node, key: str, kinds_of: Kinds) -> yaml.Node:
    """Copy a node, with numbers as text under keys that hold text, and without empty sections.

    It is copied since an alias may put it under keys of several kinds.
    """
    node = copy.copy(node)
    if isinstance(node, yaml.MappingNode):
        inner = [(name, item, key if name.value == "<<" else f"{key}.{name.value}") for name, item in node.value]
        node.value = [
            (name, _as_meant(item, place, kinds_of))
            for name, item, place in inner
            if not (item.tag.endswith(":null") and _is_empty_section(item.value, kinds_of(place.lstrip("."))))
        ]
    elif isinstance(node, yaml.SequenceNode):
        node.value = [_as_meant(item, f"{key}.{index}", kinds_of) for index, item in enumerate(node.value)]
    elif node.tag.endswith((":int", ":float")) and kinds_of(key.lstrip(".")) - {type(None), bool} == {str}:
        node.tag = "tag:yaml.org,2002:str"
    return node


def _is_empty_section(written: str, kinds: set[Any]) -> bool:
    """Tell whether a null stands for an empty section or list: a bare key, or a `null` that the key cannot hold."""
    return bool(kinds & {dict, list}) and (not written or type(None) not in kinds)


def read_yaml(path: Path, kinds_of: Kinds = lambda key: set()) -> Any:
    """Read a file, where `kinds_of` gives the types that a dotted key may hold.

    A number that is meant as text stays as it is written: version 1.10 is not 1.1. An empty section is left out, so
    that it undoes nothing that another file has set.
    """
    try:
        loader = _Loader(read_bounded(path))
        node = loader.get_single_node()
        return node and loader.construct_document(_as_meant(node, "", kinds_of))
    except RecursionError:
        raise Refused(Problem(str(path), None, "holds an alias inside its own anchor")) from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Refused(Problem(str(path), None, f"not valid YAML: {line}{error.problem}")) from None
    except yaml.YAMLError:
        raise Refused(Problem(str(path), None, "not UTF-8 text", "Save it as UTF-8.")) from None
    except OSError as error:
        raise Refused(Problem(str(path), None, f"cannot be read: {error.strerror}")) from None
