"""Check each run for everything that can be known before it is queued."""

import operator
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from batchyard.hpc_tech.rules import check_site
from batchyard.hpc_tech.secrets import telltale_values
from batchyard.hpc_tech.side_environments import check_side_environments
from batchyard.hpc_tech.storage import check_root
from batchyard.launch.compose.pipeline import in_entry
from batchyard.launch.plan.environment import has_own_python
from batchyard.launch.plan.job_checks import is_on_site
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.plan.software_checks import check_software
from batchyard.launch.plan.specs import as_it_starts
from batchyard.models.metric_inputs import check_metrics
from batchyard.slurm.options import check_passed_options
from batchyard.spec import keys
from batchyard.spec.actions import SHIPPED_DIR
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.functions import import_function, why_unusable
from batchyard.spec.secrets import is_credential
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.validation import unknown_key
from batchyard.spec.yaml_files import read_yaml

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z]{34}\b")
_SAME_FOR_ALL = ("root", "dry_run", "wait", "budget", "cluster.scheduler", "cluster.mail")


def check_runs(runs: Sequence[PlannedRun]) -> Iterator[Problem]:
    secrets = telltale_values(name for run in runs for name in run.spec.cluster.secrets)
    seen = set()
    for run, spec in ((one, spec) for one in runs for spec in one.possible_specs):
        try:
            spec = as_it_starts(spec) if spec.awaited and not run.run.is_completed() else spec
            on_site = bool(spec.needed_environments) and is_on_site(spec)
            problems = [*check_side_environments(spec, on_site=on_site), *check_metrics(spec)]
            problems += [*_check_action(spec), *_check_secrets(spec, secrets)]
        except Refused as refusal:
            problems = list(refusal.problems)
        if has_own_python(spec):
            # The action's checks have looked at this Python, which is not the one that the ranks run.
            problems = [problem for problem in problems if problem.check != "packages"]
        problems += check_software(spec)
        problems += _check_earlier_attempt(run)
        if (request := (id(spec.cluster), id(spec.placement), spec.root, *spec.skip_checks)) not in seen:
            seen.add(request)
            problems += check_site(spec.cluster, spec.placement)
            problems += check_passed_options(spec.cluster, spec.placement)
            problems += check_root(Path(spec.root), spec.cluster)
        if spec.sweep.share_node:
            problems = [problem for problem in problems if problem.check != "idle-gpus"] + list(_check_sharing(spec))
        for problem in not_overruled(problems, spec.skip_checks):
            yield in_entry(run.entry, problem) if run.entry else problem
    for key in _SAME_FOR_ALL:
        if len({operator.attrgetter(key)(run.spec) for run in runs}) > 1:
            reason = "must be the same for all points of a sweep or a pipeline"
            yield Problem(key, None, reason, "Submit them separately.")


def check_skipped_names(specs: Sequence[PlannedSpec]) -> Iterator[Problem]:
    """Refuse a name in `skip_checks` that no check has. A user's own checks may have any."""
    skipped = {name for spec in specs for name in spec.skip_checks}
    if skipped and all(name.startswith("batchyard.") for spec in specs for name in spec.action.checks):
        known = read_yaml(SHIPPED_DIR / "check_names.yaml")
        for name in sorted(skipped.difference(known)):
            yield Problem("skip_checks", name, "no check has this name", nearest(name, known))


def not_overruled(problems: Iterable[Problem], skipped: Sequence[str]) -> Iterator[Problem]:
    return (problem for problem in problems if not (problem.check and problem.check in skipped))


def _check_earlier_attempt(planned: PlannedRun) -> Iterator[Problem]:
    """Repeat the warnings of a run that is being resumed. They are no errors, so the rest of its sweep can go on."""
    if (warnings := planned.run.warnings()) and not planned.run.is_completed() and planned.spec.recovery.stop_diverged:
        fix = "A run that has diverged stops again as it starts, unless you add recovery.stop_diverged=false."
        yield Problem("", None, f"In {planned.id}, {'; '.join(warnings)}", fix, level="warning")


def _check_action(spec: PlannedSpec) -> Iterator[Problem]:
    for key, name in (("run", spec.action.run), ("disk", spec.action.disk)):
        if name and (reason := why_unusable(name)):
            yield Problem(f"action.{key}", name, reason, check="action")
    for key in spec.action.uses or ():
        if not keys.types_of(key):
            yield Problem("action.uses", key, "no such key", unknown_key(key, None).fix)
    for name in spec.action.checks:
        try:
            problems = list(import_function(name)(spec) or ())
            if not all(isinstance(problem, Problem) for problem in problems):
                raise TypeError("a check yields batchyard.spec.errors.Problem objects")
        except Refused as refusal:
            problems = list(refusal.problems)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"failed with {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
            problems = [Problem("action.checks", name, reason, check="action")]
        yield from problems


def _check_secrets(spec: PlannedSpec, secrets: dict[str, str]) -> Iterator[Problem]:
    fix = "Export it in your shell instead; over ssh, list it in cluster.secrets too. A shell line can use it as $NAME."
    for section, variables in (("env", spec.env), ("cluster.env", spec.cluster.env)):
        for name in (name for name, value in variables.items() if is_credential(name, value)):
            yield Problem(f"{section}.{name}", None, "a secret would be written to spec.yaml", fix, "secrets")
    text = spec.model_dump_json(exclude={"placement"})
    if token := "hf_" in text and _HUB_TOKEN.search(text):
        secrets = {"HF_TOKEN": token[0]} | secrets
    for name, secret in secrets.items():
        if secret in text:
            key = next((key for key, value in keys.leaves(spec.model_dump()) if secret in str(value)), "")
            yield Problem(key, None, f"holds the value of ${name}, which would be written to spec.yaml", fix, "secrets")


def _check_sharing(spec: PlannedSpec) -> Iterator[Problem]:
    placement = spec.placement
    if spec.cluster.scheduler == "local":
        return
    if placement.ranks != 1 or placement.gpus_per_node != 1:
        reason = f"only one-GPU points can share a node, and this one has {placement.gpus_per_node * placement.nodes}"
        yield Problem("sweep.share_node", "true", reason, "Set resources.gpus_per_node=1.")
    elif not (placement.node and placement.node.gpus):
        yield Problem("sweep.share_node", "true", "needs to know a node's size", "Set cluster.node.gpus.")
