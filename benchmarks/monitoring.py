"""The CPU time that monitoring takes from a run that only sleeps, which a busy machine does not change.

PYTHONPATH=tests .venv/bin/python benchmarks/monitoring.py [SECONDS]

On a machine without GPUs, four are stood in for beneath the real Python bindings, so the driver's own time is left out.
"""

import contextlib
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from batchyard.hpc_tech.drivers import has_driver
from batchyard.hpc_tech.monitoring.sampler import monitored
from batchyard.hpc_tech.monitoring.usage import read_samples
from batchyard.hpc_tech.ranks import Rank
from batchyard.runs.context import Context
from batchyard.spec.spec import PlannedSpec


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    """An action: sleep beside a monitor whose CPU time is measured. The run's own monitoring is off."""
    watched = spec.model_copy(update={"monitoring": spec.monitoring.model_copy(update={"enabled": True})})
    before = cpu_seconds()
    with monitored(context.attempt, watched, Rank()):
        time.sleep(spec.params["seconds"])
        stopping = time.monotonic()
    delay = time.monotonic() - stopping
    # A child's time is counted once it has been waited for.
    with contextlib.suppress(ChildProcessError):
        os.wait()
    (samples,) = read_samples(context.attempt)
    return {"cpu": cpu_seconds() - before, "delay": delay, "samples": len(samples), "gpus": len(samples[-1]["gpus"])}


def main(seconds: int) -> None:
    from support import gpu_libraries
    from support.user import User, result

    def line(vendor: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            env = dict(os.environ)
            if vendor in ("nvidia", "amd"):
                env |= gpu_libraries.environment(Path(folder), vendor)
            user = User(Path(folder), env)
            action = user.own_action(Path(__file__).read_text())
            gpus = f"resources.gpus_per_node={0 if vendor == 'host only' else 4}"
            words = (gpus, "resources.ranks_per_node=1", f"params.seconds={seconds}", "monitoring.enabled=false")
            found = result(user.submit(action, *words))
        return (
            f"{vendor:10} {found['gpus']} GPUs, {found['samples']} samples: {1000 * found['cpu']:.0f} ms of CPU, "
            f"{found['cpu'] / seconds:.3%} of one core; the end took {1000 * found['delay']:.0f} ms"
        )

    with ThreadPoolExecutor() as pool:
        print(*pool.map(line, ["host only", *(["real"] if has_driver() else ["nvidia", "amd"])]), sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 300)
