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
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _as_meant(node: yaml.Node, key: str, kinds_of: Kinds) -> yaml.Node:
    """Copy a node, read by what its keys hold. It is copied since an alias may put it under keys of several kinds."""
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
    """A bare key is one, and so is a `null` that the key cannot hold."""
    return bool(kinds & {dict, list}) and (not written or type(None) not in kinds)


def read_yaml(path: Path, kinds_of: Kinds = lambda key: set()) -> Any:
    """Read a file, where `kinds_of` gives the types that a dotted key may hold.

    A number that is meant as text stays as it is written: version 1.10 is not 1.1. An empty section is left out, so
    that it undoes nothing that another file has set.
    """
    try:
        loader = _Loader(path.read_bytes())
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
