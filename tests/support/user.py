"""Drive batchyard as a user does, through `main.py`."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

REPO = Path(__file__).resolve().parents[2]
SHARED_DATA = REPO.parent / "shared" / "data"
ENDED = ("completed", "failed", "cancelled", "interrupted")


def wait_until(condition, seconds=180, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


def read_json(path):
    return json.loads(path.read_text()) if path.exists() else {}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def base_environment():
    """Without what would point batchyard at a real site, or at its user's own settings."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("BATCHYARD_", "SLURM_", "SBATCH_"))
    }
    path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    # Tests compare with the CPU and start more ranks than there are GPUs; those marked `gpu` undo this.
    env["CUDA_VISIBLE_DEVICES"] = ""
    return env | {
        "PATH": path,
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "UCX_NET_DEVICES": "lo",
        "FI_TCP_IFACE": "lo",
    }


@dataclass
class User:
    """Works in a folder of its own, with the runs in `outputs` there."""

    cwd: Path
    env: dict = field(default_factory=base_environment)
    main: Path = REPO / "main.py"

    def __post_init__(self):
        self.env = self.env | {"XDG_CONFIG_HOME": str(self.cwd / ".config")}

    @property
    def root(self):
        return self.cwd / "outputs"

    def start(self, *words, launcher=(sys.executable,), **options):
        command = [*launcher, str(self.main), *map(str, words)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.cwd, env=self.env, **streams | options)

    def run(self, *words, status=0, input=None, **options):
        process = self.start(*words, **options, **({"stdin": subprocess.PIPE} if input else {}))
        out, err = process.communicate(input)
        assert status is None or process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def submit(self, *words, **options):
        """The folder of the one run."""
        (row,) = self.json(*words, **options)
        return Path(row["dir"])

    def status(self, run):
        (row,) = self.json("status", run.name, "--root", run.parents[1])
        return row

    def wait(self, run, seconds=300):
        def ended():
            # `status` costs CPU that the run needs, so it is asked seldom until the folder shows an end.
            ask_at = time.monotonic() + 4
            wait_until(lambda: time.monotonic() > ask_at or (attempts(run)[-1] / "outcome.json").exists())
            time.sleep(0.5)
            return (row := self.status(run))["state"] in ENDED and row

        return wait_until(ended, seconds, f"{run.name} to end")

    def wait_for_all(self, seconds=300):
        def ended():
            time.sleep(0.7)
            rows = self.json("status")
            return all(row["state"] in ENDED for row in rows) and rows

        return wait_until(ended, seconds, "all runs to end")

    def write(self, name, text):
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def fake_command(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/bash\n{script}\n").chmod(0o755)
        self.env["PATH"] = f"{self.cwd}/bin:{self.env['PATH']}"

    def own_action(self, source, name="mine", extra=""):
        """Define `run(spec, context)` as an action, and return the word that chooses it."""
        self.write(f"{name}_action.py", source)
        self.write(f"conf/action/{name}.yaml", f"run: {name}_action:run\n{extra}")
        return f"action={name}"


def losses(run):
    rows = read_rows(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def result(run):
    return json.loads((run / "result.json").read_text())["metrics"]


def attempts(run):
    return sorted((run / "attempts").glob("[0-9]*"), key=lambda path: int(path.name))


def all_logs(run):
    return "".join(path.read_text() for attempt in attempts(run) for path in sorted(attempt.glob("*.log")))


def processes_of(run):
    """Everything that this run's attempts started and that is still alive."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.environ().get("BATCHYARD_ATTEMPT", "").startswith(f"{run}/"):
                found.append(process)
        except psutil.Error:
            continue
    return found


def rank_process(run, rank):
    for process in processes_of(run):
        variables = process.environ()
        index = variables.get("SUBMITIT_LOCAL_GLOBALID", variables.get("SLURM_PROCID"))
        if process.name() != "srun" and process.cmdline()[-1] == "worker" and index == str(rank):
            return process
    return None
