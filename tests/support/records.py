"""Run folders with chosen figures in them, for what reads runs."""

import time

from batchyard.runs import files, processes
from batchyard.runs.folder import Root
from batchyard.runs.outcome import Outcome
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import dump_spec

START = 1_800_000_000


def write_run(user, name, spec, metrics=None, *, steps=(), seconds=3600, failure=None):
    """`spec` is one that the `planned` fixture gave."""
    run, spec = Root(user.root).run(f"{name}-0123456789"), PlannedSpec.model_validate(spec)
    claim = {"job": "sweeps/s/job", "lane": 0, "scheduler": spec.cluster.scheduler, "code": "c0de", "user": "u"}
    claim |= {"submitter": processes.identify(), "time": time.time(), "after": [], "point": ""}
    attempt = run.add_attempt(len(run.attempts()) + 1, claim)
    files.write_text(run.spec_file, dump_spec(spec))
    files.append_json_lines(run.metrics_file, steps)
    attempt.write("started", {"time": START, "placement": spec.placement.model_dump(exclude={"queue", "node"})})
    attempt.write("progress", {"time": START + seconds - 1, "saved_step": steps[-1]["step"] if steps else 0})
    attempt.end(Outcome("error" if failure else "done", failure or "", time=START + seconds))
    if not failure:
        files.write_json(run.result_file, {"metrics": metrics or {}})
    return run
