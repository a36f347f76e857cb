"""A planned spec as the text of `spec.yaml`, and back."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import yaml

from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import FORMAT_VERSION, PlannedSpec
from batchyard.spec.yaml_files import SafeDumper, SafeLoader


@functools.lru_cache(maxsize=4096)
def _entry_as_yaml(entry_json: str) -> str:
    ((name, value),) = (entry := json.loads(entry_json)).items()
    if isinstance(value, dict) and len(value) > 1:
        # A swept section still shares all but a few of its keys.
        texts = [_key_as_yaml(name, key, json.dumps(item)) for key, item in value.items()]
        return texts[0] + "".join(text.partition("\n")[2] for text in texts[1:])
    return _as_yaml(entry)


@functools.lru_cache(maxsize=4096)
def _key_as_yaml(section: str, key: str, value_json: str) -> str:
    return _as_yaml({section: {key: json.loads(value_json)}})


def _as_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=SafeDumper, sort_keys=False, allow_unicode=True, width=120)


def dump_spec(spec: PlannedSpec) -> str:
    # Dumping YAML is slow, and the points of a sweep share most of their sections.
    return "".join(_entry_as_yaml(json.dumps({key: value})) for key, value in spec.model_dump(mode="json").items())


_SECTION, _KEY = re.compile(r"\n(?=\w+:\s)"), re.compile(r"\n(?=  \w+:\s)")


@functools.lru_cache(maxsize=4096)
def _members_as_json(text: str, depth: int) -> str:
    """Convert some keys and values from YAML to the text between the braces of a JSON object."""
    head, *parts = _KEY.split(text) if depth == 0 else [text]
    if parts and re.fullmatch(r"\w+:", head):
        return f'"{head[:-1]}": {{{", ".join(_members_as_json(part, 1) for part in parts)}}}'
    return json.dumps({**(yaml.load(text.removesuffix("\n") + "\n", SafeLoader) or {})}, default=str)[1:-1]


def _as_tree(text: str) -> Any:
    # Parsing YAML is slow too, and a report reads thousands of specs that share all but a few of their keys.
    members = (_members_as_json(section, 0) for section in _SECTION.split(text))
    return json.loads(f"{{{', '.join(filter(None, members))}}}")


def load_spec(path: Path) -> PlannedSpec:
    """Read a run's spec, or where that is gone, the copy of its latest attempt."""
    if not path.exists():
        copies = path.parent.glob(f"attempts/[0-9]*/{path.name}")
        path = max(copies, key=lambda copy: copy.parent.name.zfill(9), default=path)
    try:
        tree = _as_tree(path.read_text(encoding="utf-8"))
        if tree["format_version"] > FORMAT_VERSION:
            raise Refused(Problem(str(path), None, "was written by a newer batchyard", "Upgrade batchyard."))
        return PlannedSpec.model_validate(tree)
    except (OSError, yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        reason = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({str(error).splitlines()[0]})"
        fix = "Submit the run's command again to rewrite it. If that plans another id, name its model/ folder."
        raise Refused(Problem(str(path), None, reason, fix)) from None
