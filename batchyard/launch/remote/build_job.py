"""Build a staged environment in a Slurm job, since login nodes kill long processes."""

import contextlib
import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from batchyard.hpc_tech import secrets
from batchyard.hpc_tech.billing import job_cost
from batchyard.hpc_tech.placement import place
from batchyard.hpc_tech.rules import check_site
from batchyard.hpc_tech.staging.shell import ScriptFailed
from batchyard.launch.plan.checks import not_overruled
from batchyard.launch.remote.site import Site
from batchyard.slurm import executor, options
from batchyard.spec.cluster import Placement, ResourcesSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import Spec

_TIME = "30m"


def build_placement(spec: Spec) -> Placement:
    """Return the smallest request for the build job, on the debug queue if the site has one. Raises `Refused`."""
    cluster = spec.cluster
    has_gpus = place(spec.resources, cluster).gpus_per_node > 0
    placement = place(ResourcesSpec(gpus_per_node=int(has_gpus), time=_TIME), cluster, debug=True)
    problems = not_overruled(check_site(cluster, placement), spec.skip_checks)
    if errors := [problem for problem in problems if problem.level == "error"]:
        raise Refused(*errors)
    return placement


def run_build(site: Site, spec: Spec, lines: list[str], results: Sequence[Path]) -> None:
    """Run the lines in a job, and wait until the listings in `results` are complete.

    If the connection breaks, calling this again waits for the same job.
    """
    cluster, placement = spec.cluster, build_placement(spec)
    name = f"stage-{hashlib.sha256(ascii(results).encode()).hexdigest()[:10]}"
    folder = site.root.staged_dir / "builds" / name
    sbatch = options.sbatch_options(cluster, placement, warning_seconds=0)
    del sbatch["signal"]
    # singleton: of two shells that submit at once, the second finds the work done.
    own = {"job-name": name, "output": "build.log", "dependency": "singleton"}
    setup = [*secrets.UNSEALING_LINES, *lines]
    site.write(folder / executor.SCRIPT_NAME, executor.write_script({**sbatch, **own}, setup, [["true"]]))
    cost = f"{job_cost(cluster, placement):.3g} {cluster.billing.unit}"
    print(f"Building the environment in the job {name}, for at most {cost}", flush=True)
    # Seal the credentials of the site's shell, not this machine's: the job's setup may need them.
    seal = secrets.seal(cluster, dict(entry.split("=", 1) for entry in site.run("env -0").split("\0") if "=" in entry))
    sealing = f"(umask 077; printf %s {shlex.quote(seal.script)} >{secrets.SEALED_FILE})"
    waiting = executor.submit_and_wait_lines(folder, name, cluster.slurm_cluster, before=sealing)
    changes = [
        shlex.join(["unset", "-v", name] if value is None else ["export", f"{name}={value}"])
        for name, value in seal.variables.items()
    ]
    with contextlib.suppress(ScriptFailed):
        site.shell.run("\n".join([*changes, waiting]), show_errors=True)
    if site.not_whole(results):
        log = site.run(f"tail -n 15 {shlex.quote(str(folder / 'build.log'))} 2>/dev/null; true")
        reason = f"The environment was not built. {folder}/build.log ends:\n{log}" if log else "The job did not run"
        raise Refused(Problem("", None, reason.strip(), "Fix the cause, and run the command again."))
