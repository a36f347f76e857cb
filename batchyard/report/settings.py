"""A run's settings as flat keys, and those in which runs differ."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from batchyard.models.locate import as_trained, source_run
from batchyard.runs.folder import Root, Run
from batchyard.spec import keys
from batchyard.spec.errors import Refused
from batchyard.spec.model import DeepSpeedSpec, split_step
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

Settings = dict[str, Any]
RUN_IN_TEXT = re.compile(r"\w[\w.-]*-[0-9a-f]{10}(?:-\d+)?\b")
TEMPLATES = "prompt.templates"

# These say how a run is queued and looked after, and change no result.
_LEFT_OUT = {
    "format_version", "action", "cluster", "resources", "placement", "recovery", "monitoring", "sweep", "root",
    "inherit", "then", "budget", "skip_checks", "dry_run", "wait", "fresh", "fingerprints", "environments", "pipeline",
}  # fmt: skip
# What the name of the DeepSpeed strategy already says.
_IN_STRATEGY = ("stage", "offload_optimizer.device", "offload_param.device")
_GROUPS = ("deepspeed", "peft")
_OF_TRAINING = ("trainer", "trained", *_GROUPS)


def settings_of(spec: PlannedSpec, run: Run | None = None) -> Settings:
    """Return the settings that may change a run's result, by dotted key."""
    placement = spec.placement
    settings = {
        "experiment": spec.experiment,
        "action": spec.action.name,
        "cluster": spec.cluster.name,
        "cluster.node.gpu": placement.node.gpu if placement.node else None,
        "resources.nodes": placement.nodes,
        "resources.gpus_per_node": placement.gpus_per_node,
        "resources.ranks_per_node": placement.ranks_per_node,
        "resources.cpus_per_rank": spec.resources.cpus_per_rank,
        "deepspeed": _strategy(spec.deepspeed),
        "peft": spec.peft.method,
    }
    tree = spec.model_dump(mode="json", exclude=_LEFT_OUT | ({"peft"} if spec.peft.method == "none" else set()))
    for name, section in spec.sections.items():
        # Leave out the content of files, since another key names each file.
        for key in section.READ_INTO.values():
            del tree[name][key]
    if spec.action.ignores("trainer") and not spec.action.scores:
        del tree["trainer"]
    # These follow from the languages, and runs of format 1 have none.
    del tree["prompt"]["language_names"]
    for source in tree["data"]["sources"] or ():
        # Planning has filled in the whole prompt, which is too long for a table.
        source["prompt"] = source["prompt"] and source["prompt"]["name"]
        for key in [key for key, value in source.items() if value is None]:
            del source[key]
    implied = {"peft.method", *(f"deepspeed.config.zero_optimization.{key}" for key in _IN_STRATEGY)}
    settings |= {key: value for key, value in keys.leaves(tree) if value is not None and key not in implied}
    settings |= {"name": (run and run.name()) or spec.label, "trainer.run_name": None}
    return {key: value for key, value in settings.items() if value is not None}


def with_training(settings: Settings, root: Root) -> Settings:
    """Add to an evaluation's settings those under which its model was trained, if a run trained it."""
    own = {key: value for key, value in settings.items() if _section(key) not in _OF_TRAINING}
    if settings["peft"] == "qlora":
        # To an evaluation, QLoRA only means a 4-bit model.
        own.setdefault("model.quantization", "4bit")
    with contextlib.suppress(Refused):
        if (name := own.get("model.name")) and (run := source_run(name, root)):
            trained_id, trained = as_trained(run.id, load_spec(run.spec_file), root)
            theirs = settings_of(trained, root.run(trained_id))
            theirs |= {f"trained.{key}": theirs[key] for key in ("name", "model.name", "data.path") if key in theirs}
            if (step := split_step(name)[1]) is not None:
                own["model.step"] = step
            if own.get("data.path") == f"run:{run.id}":
                del own["data.path"]
            elif {source.get("path") for source in own.get("data.sources", ())} == {f"run:{run.id}"}:
                del own["data.sources"]
            return {key: value for key, value in theirs.items() if _section(key) in _OF_TRAINING} | own
    return own


def name_of_model(name: str, root: Root) -> str:
    """Return the `name` of the run that made a model, or where there is none, the model's own."""
    with contextlib.suppress(Refused):
        if run := source_run(name, root):
            return name.replace(run.id, run.name() or load_spec(run.spec_file).label or run.id)
    return name


def _section(key: str) -> str:
    return key.partition(".")[0]


def _strategy(deepspeed: DeepSpeedSpec) -> str:
    if deepspeed.config is None:
        return "none"
    offloads = (deepspeed.offloads("optimizer"), deepspeed.offloads("param"))
    if offloads[0] and offloads[1] == (deepspeed.stage == 3):
        return f"zero{deepspeed.stage}_offload"
    return f"zero{deepspeed.stage}" + "_offload_optimizer" * offloads[0] + "_offload_param" * offloads[1]


def differing(runs: Sequence[Settings]) -> list[str]:
    """Return the keys in which runs differ.

    A key that only comes with a group's option, as `peft.r` does with `peft=lora`, is no difference of its own.
    """
    found = []
    # A base model's evaluation differs in no setting of training.
    trained = [settings for settings in runs if "peft" in settings]
    # Comparing whole rows first is far quicker than going through every key of every run.
    first = runs[0] if runs else {}
    unlike = {key for row in runs for key, value in row.items() if key not in first or first[key] != value}
    unlike.update(*(first.keys() - row.keys() for row in runs))
    for key in filter(unlike.__contains__, dict.fromkeys(itertools.chain.from_iterable(runs))):
        section, by_option = _section(key), defaultdict(set)
        for settings in trained if section in _OF_TRAINING else runs:
            option = settings[section] if section in _GROUPS and key != section else None
            by_option[option].add(repr(settings.get(key)))
        given = {repr(settings[key]) for settings in runs if key in settings}
        if len(given) > 1 or any(len(values) > 1 for values in by_option.values()):
            found.append(key)
    if all(settings.get("resources.ranks_per_node") == settings.get("resources.gpus_per_node") for settings in runs):
        return [key for key in found if key != "resources.ranks_per_node"]
    return found
