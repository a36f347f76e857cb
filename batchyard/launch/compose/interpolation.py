"""Resolve `${...}` in a composed config, with OmegaConf."""

import math
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from batchyard.launch.compose.expansion import check_expansion
from batchyard.launch.compose.overrides import Typed, escaped
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused

# Lets one key follow swept ones, as the batch size follows the GPUs in weak scaling. The name has a prefix because
# resolvers are shared with other Hydra apps.
OmegaConf.register_new_resolver("batchyard.product", lambda *factors: math.prod(map(int, factors)), replace=True)


def interpolates(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(interpolates, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not isinstance(value, Typed) and ("${" in value or value == "???")


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return escaped(value) if isinstance(value, Typed) else value


def resolve(tree: keys.Tree) -> keys.Tree:
    pending = [name for name, section in tree.items() if interpolates(section)]
    # OmegaConf is slow to build, so it gets only the sections that interpolations mention.
    mentioned = set(re.findall(r"\w+", str([tree[name] for name in pending])))
    visible = {name: section for name, section in tree.items() if name in mentioned or name in pending}
    check_expansion(visible := _escaped(visible))
    try:
        config = OmegaConf.create(keys.merged(keys.defaults_of(mentioned), visible))
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refused(Problem(error.full_key or "", None, "is required", "Give it a value.")) from None
    except OmegaConfBaseException as error:
        reason = f"cannot be interpolated: {str(error).splitlines()[0]}"
        raise Refused(Problem(error.full_key or "", None, reason, "Write \\${ for the text ${.")) from None
    return tree | {name: _same_keys(resolved[name], tree[name]) for name in pending}


def _same_keys(resolved: Any, given: Any) -> Any:
    """Keep only the keys that were given, and drop the defaults that were added for interpolations to refer to."""
    if isinstance(resolved, dict) and isinstance(given, dict):
        return {name: _same_keys(resolved[name], value) for name, value in given.items()}
    return resolved
