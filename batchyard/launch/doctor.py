"""Examine a site: the account, the storage, the software and the model, and then the nodes, in one short job."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from batchyard.hpc_tech.containers import LIKE_APPTAINER
from batchyard.hpc_tech.storage import free_bytes, try_writing
from batchyard.launch.control.carry_out import carry_out
from batchyard.launch.plan.checks import not_overruled
from batchyard.launch.plan.planned import Plan
from batchyard.launch.plan.submission import Submission, checked_submission
from batchyard.models.checks import check_installed, check_model
from batchyard.runs import files
from batchyard.slurm import commands, limits
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec

# Between GPUs, less than this means plain sockets: a 100 Gb/s link carries 12 GB/s.
_LEAST_GB_PER_SECOND = 5
_SOFTWARE_CHECKS = ("software", "packages", "staged", "secrets", "torch-build")
# What `doctor --gpu` leaves in its run's folder.
GPU_REPORT = "gpu-report.json"


@dataclass(frozen=True)
class Finding:
    topic: str
    state: Literal["ok", "warning", "error", "unchecked"]
    text: str


def check_selftest(spec: PlannedSpec) -> Iterator[Problem]:
    return check_installed("train", "torch", "transformers")


def examine(plan: Plan, stage_command: str) -> list[Finding]:
    if len(plan.runs) != 1:
        raise Refused(*plan.problems or [Problem("", None, "doctor takes one spec, not a sweep")])
    spec, submission = plan.runs[0].spec, None
    try:
        submission = checked_submission(plan)
        problems = submission.notes
    except Refused as refusal:
        problems = list(refusal.problems)
    by_topic: dict[str, list[Problem]] = {"account": [], "storage": [], "environment": []}
    for problem in problems:
        by_topic[_topic(problem)].append(problem)
    findings = [
        *_account(spec, by_topic["account"], is_accepted=submission is not None),
        *_storage(Path(spec.root), by_topic["storage"]),
        *_environment(spec, by_topic["environment"]),
        *(_model(spec, stage_command) if spec.model.name else ()),
    ]
    if submission is None:
        return [*findings, Finding("job", "unchecked", "Not submitted until the rest is mended.")]
    if spec.dry_run:
        return [*findings, Finding("job", "unchecked", "Not submitted in a dry run.")]
    return [*findings, *_run_job(submission)]


def _topic(problem: Problem) -> str:
    if problem.check in _SOFTWARE_CHECKS or problem.key.startswith("cluster.software"):
        return "environment"
    return "storage" if problem.key == "root" or problem.check in ("root", "disk-space") else "account"


def _findings(topic: str, problems: list[Problem], otherwise: str, *, was_tried: bool = True) -> Iterator[Finding]:
    """Yield the problems as findings, and then the text `otherwise` unless one of them is more than a warning."""
    yield from (Finding(topic, problem.level, str(problem)) for problem in problems if problem.level != "note")
    if all(problem.level in ("warning", "note") for problem in problems):
        yield Finding(topic, "ok" if was_tried else "unchecked", otherwise)


def _account(spec: PlannedSpec, problems: list[Problem], *, is_accepted: bool) -> Iterator[Finding]:
    if spec.cluster.scheduler == "local":
        yield from _findings("account", problems, "None is needed.")
        return
    was_asked = is_accepted and "slurm" not in spec.skip_checks
    text = "Slurm accepts the job." if was_asked else "Whether Slurm accepts the job."
    yield from _findings("account", problems, text, was_tried=was_asked)
    if accounts := commands.is_installed() and limits.of(spec.cluster.slurm_cluster).qos_by_account:
        listed = "; ".join(f"{account} (QOS {', '.join(names)})" for account, names in accounts.items())
        yield Finding("account", "ok", f"Your accounts: {listed}.")


def _storage(root: Path, problems: list[Problem]) -> Iterator[Finding]:
    if all(problem.level == "warning" for problem in problems):
        problems = [*problems, *try_writing(root)]
    text = f"{root} can be written, with {free_bytes(root) / 1e9:,.0f} GB free. Your quota may be less."
    return _findings("storage", problems, text)


def _environment(spec: PlannedSpec, problems: list[Problem]) -> Iterator[Finding]:
    cluster, container = spec.cluster, spec.cluster.software.container
    # A check starts no other runtime, and pulls no image.
    is_left_to_job = container.image and (container.runtime not in LIKE_APPTAINER or "://" in container.image)
    if is_left_to_job or (cluster.scheduler == "slurm" and not commands.is_installed()):
        return _findings("environment", problems, "Only the job shows whether it has the packages.", was_tried=False)
    return _findings("environment", problems, "The software loads, and has the packages.")


def _model(spec: PlannedSpec, stage_command: str) -> Iterator[Finding]:
    problems = [
        dataclasses.replace(problem, fix=f"To stage it: {stage_command}") if problem.check == "offline" else problem
        for problem in check_model(spec)
        if problem.key.startswith("model")
    ]
    if problems and not (problems := list(not_overruled(problems, spec.skip_checks))):
        return _findings("offline loading", [], "Its checks are overruled.", was_tried=False)
    state = "can be downloaded, or is here" if spec.cluster.internet else "is here, whole"
    return _findings("offline loading", problems, f"{spec.model.name} {state}.")


def _run_job(submission: Submission) -> Iterator[Finding]:
    (status,) = carry_out(dataclasses.replace(submission, notes=[])) or []
    spec = submission.runs[0].spec
    if status.state == "completed":
        yield from judge(status.run.metrics(), spec.placement.gpus_per_node)
    else:
        yield Finding("job", "error", f"{status.id} {status.state}: {status.reason}. Its log has more.")
    if status.state == "completed" and spec.cluster.scheduler == "slurm" and spec.placement.nodes == 1:
        fix = "For the network, give resources.nodes=2 and a cluster.partition that allows it."
        yield Finding("all-reduce", "unchecked", f"The job had one node. {fix}")
    if report := files.read_json(path := status.run.dir / GPU_REPORT):
        yield from (Finding(**finding) for finding in report["findings"])
        yield Finding("report", "ok", f"{path} has these findings for {report['device']}, and the versions.")


def judge(metrics: dict[str, Any], gpus_per_node: int) -> Iterator[Finding]:
    """Turn the results of the `selftest` action into findings."""
    ranks = metrics["ranks"]
    nodes = {rank["node"]: [other for other in ranks if other["node"] == rank["node"]] for rank in ranks}
    for node, here in nodes.items():
        seen = ", ".join(f"rank {rank['rank']} sees {rank['gpus_seen']}" for rank in here)
        ids = [rank["gpu_id"] for rank in here if rank["gpu_id"]]
        if gpus_per_node and not all(rank["gpu"] for rank in here):
            fix = "Give torch's build for these GPUs, and the site's CUDA or ROCm module, in cluster.software."
            yield Finding("GPUs", "error", f"{node}: {seen}, of the {gpus_per_node} asked for. {fix}")
        elif len(set(ids)) < len(ids):
            fix = "Check cluster.gpu_option, and any binding in cluster.srun."
            yield Finding("GPUs", "error", f"{node}: ranks share one GPU. {fix}")
        else:
            yield Finding("GPUs", "ok", f"{node}: {seen} ({here[0]['gpu'] or 'none was asked for'}).")
    if speed := metrics.get("all_reduce_gb_per_second"):
        text = f"{speed:.3g} GB/s of bus bandwidth, over {len(ranks)} ranks on {len(nodes)} of the nodes."
        if ranks[0]["gpu"] and len(nodes) > 1 and speed < _LEAST_GB_PER_SECOND:
            fix = "Load the site's NCCL or RCCL plugin, give an image rdma-core, and look with env.NCCL_DEBUG=INFO."
            yield Finding("all-reduce", "warning", f"{text} That is the speed of sockets. {fix}")
        else:
            yield Finding("all-reduce", "ok", text)
    if error := metrics.get("loading_error"):
        yield Finding("offline loading", "error", f"On a compute node: {error}. Stage the model again.")
    elif "loading_error" in metrics:
        yield Finding("offline loading", "ok", "Its config and tokenizer load on a compute node, without the Hub.")
