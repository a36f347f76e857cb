"""The command that makes a run again, worked out from its spec. It needs none of the user's own configs."""

import contextlib
import json
import re
import shlex
from typing import Any

from batchyard.data_tools import prompts
from batchyard.data_tools.mixture import Mixture
from batchyard.export.public import Public
from batchyard.launch.compose.composer import Composer
from batchyard.spec import keys
from batchyard.spec.actions import SHIPPED_DIR
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Refused
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.spec.yaml_files import read_yaml

# These name the user's own services and queues, and change no weight.
_LEFT_OUT = ("trainer.report_to", "trainer.run_name", "trainer.project", "prepare.ahead", "prepare.account",
             "prepare.partition", "prepare.qos", "prepare.cpus", "prepare.time")  # fmt: skip
_LINE = 100


def command_of(spec: PlannedSpec, public: Public) -> str:
    """Give it as lines for a shell, with each file by its bare name."""
    groups = _groups(spec)
    own, usual = dict(keys.leaves(_settings(spec))), _usual(groups)
    own |= {"peft.method": None} | ({} if "deepspeed" not in groups else {k: None for k in own if "deepspeed." in k})
    changed = {key: value for key, value in own.items() if value is not None and value != keys.get(usual, key)}
    # The default model may be another one later.
    changed = ({"model.name": own["model.name"]} if own.get("model.name") else {}) | changed | _layout(spec)
    words = [f"{group}={option}" for group, option in groups.items()]
    words += [f"{key}={_typed(public(value, key))}" for key, value in changed.items() if key not in _LEFT_OUT]
    lines = ["batchyard"]
    for word in map(shlex.quote, words):
        lines += [" "] if len(lines[-1]) + len(word) > _LINE else []
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def _groups(spec: PlannedSpec) -> dict[str, str]:
    """Choose the shipped options that say the most of a spec."""
    groups = {"action": spec.action.name}
    if not spec.action.ignores("peft"):
        groups["peft"] = spec.peft.method
    if spec.deepspeed.config:
        options = sorted((SHIPPED_DIR / "deepspeed").glob("*.yaml"))
        same = [path.stem for path in options if (read_yaml(path) or {}).get("config") == spec.deepspeed.config]
        groups |= {"deepspeed": same[0]} if same else {}
    return groups


def _usual(groups: dict[str, str]) -> keys.Tree:
    """Give what these options set by themselves. A user's own action may not be at hand."""
    usual = keys.defaults_of([*Spec.model_fields, groups["action"]])
    with contextlib.suppress(Refused):
        usual = keys.merged(usual, Composer().compose(groups))
    return usual


def _settings(spec: PlannedSpec) -> keys.Tree:
    used = spec.action.used_keys(translates=bool(spec.trainer.eval_translations))
    whole, tree = spec.model_dump(mode="json"), keys.Tree()
    for key in (*used, "params"):
        tree = keys.with_value(tree, key, keys.get(whole, key))
    tree = keys.without(tree, "deepspeed.file")
    if "prompt" in tree:
        tree["prompt"] = _prompt(spec.prompt, spec.data, spec.root)
    if "data" in tree and spec.data.sources:
        sources = []
        for source, part in zip(spec.data.sources, Mixture(spec.data).parts.values(), strict=True):
            prompt, shared = source.prompt and _prompt(source.prompt, part, spec.root), tree.get("prompt", {})
            own = {key: value for key, value in (prompt or {}).items() if value not in (None, shared.get(key))}
            sources.append(source.model_dump(exclude_none=True, exclude={"prompt"}) | ({"prompt": own} if own else {}))
        tree["data"] = tree["data"] | {"sources": sources}
    return tree


def _prompt(prompt: PromptSpec, data: DataSpec, root: str) -> keys.Tree:
    """Leave out what planning would look up again in a shipped file."""
    tree, found = (
        prompt.model_dump(mode="json"),
        {"templates": None, "backward_templates": None, "language_names": None},
    )
    is_shipped = (prompts.SHIPPED_DIR / f"{prompt.name}.yaml").is_file() and "/" not in prompt.name
    tree |= {"examples": None} if prompt.shot_pairs else {}
    with contextlib.suppress(Refused):
        name = prompt.name if is_shipped else PromptSpec().name
        again = prompts.resolve(prompt.model_copy(update={**found, "name": name}), data, root)
        tree |= {key: None for key in found if getattr(again, key) == getattr(prompt, key)}
    return tree if is_shipped else tree | {"name": None}


def _layout(spec: PlannedSpec) -> dict[str, int]:
    placement = spec.placement
    layout = {"nodes": placement.nodes} if placement.nodes > 1 else {}
    layout |= {"gpus_per_node": placement.gpus_per_node} if placement.gpus_per_node else {}
    layout |= (
        {"ranks_per_node": placement.ranks_per_node}
        if placement.ranks_per_node != (placement.gpus_per_node or 1)
        else {}
    )
    return {f"resources.{key}": count for key, count in layout.items()}


def _typed(value: Any, *, is_inner: bool = False) -> str:
    """Write a value in Hydra's grammar."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_typed(own, is_inner=True)}' for key, own in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_typed(own, is_inner=True) for own in value)}]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = re.fullmatch(r"[A-Za-z][\w./@-]*" if is_inner else r"[A-Za-z][\w./@:-]*", value, re.ASCII)
    if is_word and value.lower() not in ("null", "true", "false", "inf", "nan"):
        return value
    # Backslashes count only before a quote.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + ("\\" + found[2] if found[2] else ""), value) + '"'
