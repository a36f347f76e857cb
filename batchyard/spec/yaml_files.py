"""Read users' YAML by the rules of YAML 1.2, in which `no` and `12:00:00` are text and `1e-4` is a number."""

import re
from pathlib import Path
from typing import Any

import yaml

from batchyard.spec.errors import Problem, Refused

SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
SafeDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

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


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Refused(Problem(str(path), None, f"not valid YAML: {line}{error.problem}")) from None
    except yaml.YAMLError:
        raise Refused(Problem(str(path), None, "not UTF-8 text", "Save it as UTF-8.")) from None
    except OSError as error:
        raise Refused(Problem(str(path), None, f"cannot be read: {error.strerror}")) from None
