"""Checks of a Primus run, made before it is submitted."""

import os
from collections.abc import Iterator
from pathlib import Path

from batchyard.spec import keys
from batchyard.spec.errors import Level, Problem, Refused, has_error, nearest
from batchyard.spec.spec import PlannedSpec
from batchyard.training.primus import config, launcher
from batchyard.training.primus.figures import skipped_steps
from batchyard.training.primus.parallelism import check_parallelism
from batchyard.training.primus.settings import PrimusSpec


def check(spec: PlannedSpec) -> Iterator[Problem]:
    primus, placement = PrimusSpec.of(spec), spec.placement
    if placement.ranks_per_node != 1:
        reason, fix = "Primus starts a process for each GPU itself", "Set resources.gpus_per_node instead."
        yield Problem("resources.ranks_per_node", placement.ranks_per_node, reason, fix)
    if not placement.gpus_per_node:
        yield Problem("resources.gpus_per_node", 0, "Primus needs GPUs", "Give their number.")
    yield from _check_container(spec)
    yield from (unusable := list(_check_files(spec)))
    if has_error(unusable) or not primus.backend:
        return
    try:
        known, settings = config.settings_before_options(spec), config.settings_of(spec)
    except Refused as refusal:
        yield from refusal.problems
        return
    if known is not None:
        yield from _check_options(primus.options, known)
    if placement.gpus_per_node:
        yield from check_parallelism(primus.backend, settings, placement.nodes * placement.gpus_per_node)
    steps, skipped = config.total_steps(primus, settings), skipped_steps(primus, settings)
    if steps is not None and steps <= skipped:
        reason, fix = f"the first {skipped} only warm up, so none is timed", "Raise it, or lower primus.skip_steps."
        yield Problem(f"primus.options.{config.STEPS_KEY[primus.backend]}", steps, reason, fix, "warmup")
    for name, has_default in config.variables_named(primus).items():
        if not (has_default or name in os.environ or name in config.job_variables(spec)):
            fix = "Export it, or set it under env."
            yield Problem("primus.config", None, f"needs the variable {name}", fix, "variables")


def _check_files(spec: PlannedSpec) -> Iterator[Problem]:
    primus = PrimusSpec.of(spec)
    if primus.config is None:
        fix = "Give one of Primus's, such as examples/megatron/configs/MI300X/llama3.1_8B-BF16-pretrain.yaml."
        yield Problem("primus.config", None, "is required", fix)
    if primus.path is None and spec.dry_run:
        reason = "Primus's config, the names of its options and the model's sizes, as primus.path is not given"
        yield Problem("", None, reason, check="primus", level="unchecked")
    elif primus.path is None:
        yield Problem("primus.path", None, "is required", "Give the folder of a checkout of AMD-AGI/Primus.")
    elif not os.path.isfile(launcher.script(primus)):  # noqa: PTH113
        yield Problem("primus.path", primus.path, "has no runner/primus-cli", "Give a recent checkout of Primus.")
    elif primus.config and primus.content is None:
        folder, name = Path(primus.path) / Path(primus.config).parent, Path(primus.config).name
        fix = nearest(name, (path.name for path in folder.glob("*.yaml")))
        yield Problem("primus.config", primus.config, "no such file, here or in primus.path", fix)
    if primus.content is None:
        return
    trainer = config.trainer_of(primus)
    if trainer is None or not isinstance(trainer.get("overrides") or {}, dict):
        yield Problem("primus.config", primus.config, "is no pretraining config: it needs modules.pre_trainer")
    elif (framework := trainer.get("framework")) not in config.BACKENDS:
        yield Problem("primus.config", primus.config, f"is for {framework}, and not for Megatron or TorchTitan")
    elif framework != primus.backend:
        yield Problem("primus.backend", primus.backend, f"the config is for {framework}", "Leave it out.")


def _check_options(options: keys.Tree, known: keys.Tree) -> Iterator[Problem]:
    """Refuse an option with an unknown name or the wrong type. Primus itself would accept either silently."""
    defaults = dict(keys.leaves(known))
    for key, value in keys.leaves(options):
        default, name = defaults.get(key), f"primus.options.{key}"
        if key not in defaults:
            same_ending = [other for other in defaults if other.endswith(f".{key}")]
            fix = f"Did you mean {same_ending[0]}?" if same_ending else nearest(key, defaults)
            yield Problem(name, value, "neither the config nor Primus's presets have this", fix, "primus-options")
        elif isinstance(default, int | float) and isinstance(value, str) and "${" not in value:
            reason = "must be true or false" if isinstance(default, bool) else "must be a number"
            yield Problem(name, value, reason, check="primus-options")


def _check_container(spec: PlannedSpec) -> Iterator[Problem]:
    primus = PrimusSpec.of(spec)
    if primus.volumes and not primus.image:
        reason = "has no effect without primus.image"
        yield Problem("primus.volumes", primus.volumes, reason, "Leave it out.", "container", "warning")
    if primus.image and spec.cluster.software.container.image:
        reason = "would start a container inside that of cluster.software.container"
        yield Problem("primus.image", primus.image, reason, "Give only one of the two.")
    elif primus.image and not launcher.container_runtime():
        # A cluster's compute nodes may have what its login node lacks.
        level: Level = "error" if spec.cluster.scheduler == "local" and not spec.dry_run else "warning"
        reason, fix = "needs Docker or Podman, and this machine has neither", "Leave it out to run Primus directly."
        yield Problem("primus.image", primus.image, reason, fix, "container", level)
