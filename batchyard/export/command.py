"""Work out from a run's spec the command that repeats it, without any of the user's own config files."""

import contextlib
import shlex

from batchyard.data_tools import prompts
from batchyard.data_tools.mixture import Mixture
from batchyard.export.redacting import Redactor
from batchyard.launch.compose.composer import Composer
from batchyard.spec import keys
from batchyard.spec.actions import SHIPPED_DIR
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Refused
from batchyard.spec.quoting import override_value
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.spec.yaml_files import read_yaml

# These keys name the user's own services and queues, and do not affect the weights.
_LEFT_OUT = ("trainer.report_to", "trainer.run_name", "trainer.project", "prepare.ahead", "prepare.account",
             "prepare.partition", "prepare.qos", "prepare.cpus", "prepare.time")  # fmt: skip
_LINE_WIDTH = 100


def command_of(spec: PlannedSpec, redact: Redactor) -> str:
    """Return the shell command that repeats a run, wrapped over lines, with each file named without its folder."""
    groups = _groups(spec)
    own, defaults = dict(keys.leaves(_settings(spec))), _defaults(groups)
    own |= {"peft.method": None} | ({} if "deepspeed" not in groups else {k: None for k in own if "deepspeed." in k})
    changed = {key: value for key, value in own.items() if value is not None and value != keys.get(defaults, key)}
    # Always name the model, since a later release may have another default.
    changed = ({"model.name": own["model.name"]} if own.get("model.name") else {}) | changed | _layout(spec)
    overrides = [f"{group}={option}" for group, option in groups.items()]
    overrides += [
        f"{key}={override_value(redact(value, key))}" for key, value in changed.items() if key not in _LEFT_OUT
    ]
    lines = ["batchyard"]
    for override in map(shlex.quote, overrides):
        lines += [" "] if len(lines[-1]) + len(override) > _LINE_WIDTH else []
        lines[-1] += f" {override}"
    return " \\\n".join(lines)


def _groups(spec: PlannedSpec) -> dict[str, str]:
    """Choose the shipped config groups (`action`, `peft`, `deepspeed`) that match the spec, to shorten the command."""
    groups = {"action": spec.action.name}
    if not spec.action.ignores("peft"):
        groups["peft"] = spec.peft.method
    if spec.deepspeed.config:
        options = sorted((SHIPPED_DIR / "deepspeed").glob("*.yaml"))
        same = [path.stem for path in options if (read_yaml(path) or {}).get("config") == spec.deepspeed.config]
        groups |= {"deepspeed": same[0]} if same else {}
    return groups


def _defaults(groups: dict[str, str]) -> keys.Tree:
    """Return the values that these groups give without overrides.

    A user's own action may not be found here, and then only the spec's defaults are known.
    """
    usual = keys.defaults_of([*Spec.model_fields, groups["action"]])
    with contextlib.suppress(Refused):
        usual = keys.merged(usual, Composer().compose(groups))
    return usual


def _settings(spec: PlannedSpec) -> keys.Tree:
    """Return the part of the spec that its action reads, with each prompt reduced to what must be typed."""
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
    """Return a prompt's settings, with None for those that planning would find again in a shipped prompt file."""
    tree, found = prompt.model_dump(mode="json"), dict.fromkeys(("templates", "backward_templates", "language_names"))
    is_shipped = (prompts.SHIPPED_DIR / f"{prompt.name}.yaml").is_file() and "/" not in prompt.name
    tree |= {"examples": None} if prompt.shot_pairs else {}
    with contextlib.suppress(Refused):
        name = prompt.name if is_shipped else PromptSpec().name
        again = prompts.resolve(prompt.model_copy(update={**found, "name": name}), data, root)
        tree |= {key: None for key in found if getattr(again, key) == getattr(prompt, key)}
    return tree if is_shipped else tree | {"name": None}


def _layout(spec: PlannedSpec) -> dict[str, int]:
    """Return the `resources` overrides for the run's numbers of nodes, GPUs and ranks."""
    placement = spec.placement
    layout = {"nodes": placement.nodes} if placement.nodes > 1 else {}
    layout |= {"gpus_per_node": placement.gpus_per_node} if placement.gpus_per_node else {}
    layout |= (
        {"ranks_per_node": placement.ranks_per_node}
        if placement.ranks_per_node != (placement.gpus_per_node or 1)
        else {}
    )
    return {f"resources.{key}": count for key, count in layout.items()}
