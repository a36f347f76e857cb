"""A planned spec as the text of `spec.yaml`, and back."""

import functools
import json
from pathlib import Path
from typing import Any

import yaml

from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import FORMAT_VERSION, PlannedSpec
from batchyard.spec.yaml_files import SafeDumper, SafeLoader


@functools.lru_cache(maxsize=1024)
def _entry_as_yaml(entry_json: str) -> str:
    return yaml.dump(json.loads(entry_json), Dumper=SafeDumper, sort_keys=False, allow_unicode=True, width=120)


def dump_spec(spec: PlannedSpec) -> str:
    # Dumping YAML is slow, and the points of a sweep share most of their sections.
    return "".join(_entry_as_yaml(json.dumps({key: value})) for key, value in spec.model_dump(mode="json").items())


def load_spec(path: Path) -> PlannedSpec:
    """Read a run's spec, or where that is gone, the copy of its latest attempt."""
    if not path.exists():
        copies = path.parent.glob(f"attempts/[0-9]*/{path.name}")
        path = max(copies, key=lambda copy: copy.parent.name.zfill(9), default=path)
    try:
        tree: Any = yaml.load(path.read_bytes(), SafeLoader)
        if tree["format_version"] > FORMAT_VERSION:
            raise Refused(Problem(str(path), None, "was written by a newer batchyard", "Upgrade batchyard."))
        return PlannedSpec.model_validate(tree)
    except (OSError, yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        reason = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({str(error).splitlines()[0]})"
        fix = "Submit the run's command again to rewrite it. If that plans another id, name its model/ folder."
        raise Refused(Problem(str(path), None, reason, fix)) from None
