"""Call Primus's own launcher, `primus-cli`, on one node."""

import contextlib
import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.runs.programs import Program
from batchyard.spec import keys
from batchyard.spec.errors import RunError
from batchyard.spec.paths import absolute
from batchyard.spec.secrets import is_credential
from batchyard.spec.spec import PlannedSpec
from batchyard.training.primus import config
from batchyard.training.primus.settings import PrimusSpec

# These describe batchyard's worker, and would be wrong for the processes that Primus starts.
_WORKER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "PYTHONSAFEPATH")
_ALWAYS_PASSED = ("HF_TOKEN", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def script(primus: PrimusSpec) -> Path:
    return Path(primus.path or "") / "runner" / "primus-cli"


def container_runtime() -> str | None:
    """Return the path of the container runtime that Primus will use: Docker, or else Podman."""
    return shutil.which("docker") or shutil.which("podman")


@contextlib.contextmanager
def started(spec: PlannedSpec, context: Context) -> Iterator[Program]:
    """Start Primus on this node with a copy of its config, and stop it and its container when the block ends."""
    primus = PrimusSpec.of(spec)
    folder = context.attempt.dir / f"primus-{context.rank}"
    folder.mkdir()
    workspace = {"workspace": str(context.run_dir / "primus")}
    copy = _write_yaml(folder / "config.yaml", config.with_options(primus) | workspace)
    # Primus writes no log file of its own: its output goes to the rank's log, where secrets are removed.
    arguments = ["--numa"] if primus.numa_binding else []
    arguments += ["--log_file", os.devnull, "--", "train", "pretrain", "--config", copy]
    id_file = folder / "container-id"
    if primus.image:
        arguments = ["--config", _write_container_config(spec, context, id_file), "container", "--", *arguments]
    else:
        arguments = ["direct", *arguments]
    command = ["bash", str(script(primus)), *arguments]
    print(f"Starting {shlex.join(command)}")
    with Program("Primus", command, _environment(spec, context), script(primus).parents[1]) as program:
        try:
            yield program
        finally:
            _remove_container(id_file)


def _remove_container(id_file: Path) -> None:
    """Remove Primus's container by force. It outlives the client that started it, and its shell ignores SIGTERM."""
    if id_file.exists() and (runtime := container_runtime()):
        remove = [runtime, "rm", "--force", id_file.read_text().strip()]
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(remove, capture_output=True, timeout=60, check=False)


def _write_yaml(path: Path, content: Any) -> str:
    # Primus's launcher parses YAML line by line, so no value may be wrapped.
    files.write_text(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=math.inf))
    return str(path)


def _environment(spec: PlannedSpec, context: Context) -> dict[str, str]:
    placement = spec.placement
    env = {name: value for name, value in os.environ.items() if name not in _WORKER_VARIABLES}
    # Primus installs packages with the `pip` that it finds, which must be the user's choice and not the worker's.
    env["PATH"] = env["PATH"].removeprefix(f"{Path(sys.executable).parent}{os.pathsep}")
    if env.get("OMP_NUM_THREADS", "").isdigit() and "OMP_NUM_THREADS" not in config.job_variables(spec):
        env["OMP_NUM_THREADS"] = str(max(1, int(env["OMP_NUM_THREADS"]) // placement.gpus_per_node))
    if image := PrimusSpec.of(spec).image:
        env["DOCKER_IMAGE"] = image
    layout = {"NNODES": placement.nodes, "NODE_RANK": context.rank, "GPUS_PER_NODE": placement.gpus_per_node}
    return {"PYTHONUNBUFFERED": "1"} | env | {name: str(value) for name, value in layout.items()}


def _write_container_config(spec: PlannedSpec, context: Context, id_file: Path) -> str:
    """Write a copy of the launcher's config that passes secrets to the container by name, and return its path.

    The launcher would put the value of each variable under `env` on a command line, and print that.
    """
    own = Path.home() / ".primus.yaml"
    settings = config.read_config(own if own.exists() else script(PrimusSpec.of(spec)).with_name(".primus.yaml"))
    options = keys.get(settings, "container.options") or {}
    listed = [str(entry) for entry in options.get("env") or []]
    secret = [entry for entry in listed if _is_secret(entry)]
    if any("=" in entry for entry in secret):
        raise RunError("a secret is written in Primus's .primus.yaml. Leave its name there, and export its value.")
    names = [*_ALWAYS_PASSED, *secret, *config.job_variables(spec), *config.variables_named(PrimusSpec.of(spec))]
    # Docker and Podman take a name without a value from their own environment.
    names_file = id_file.with_name("variables.txt")
    files.write_text(names_file, "".join(f"{name}\n" for name in dict.fromkeys(names) if name in os.environ))
    changes = {
        "name": f"{context.run_dir.name}-{context.attempt.number}-{context.rank}",
        "cidfile": str(id_file),
        "env": [entry for entry in listed if entry not in secret],
        "env-file": str(names_file),
        "volume": [*(options.get("volume") or []), *map(_mount, [str(context.run_dir), *PrimusSpec.of(spec).volumes])],
    }
    return _write_yaml(id_file.with_name("launcher.yaml"), keys.with_value(settings, "container.options", changes))


def _is_secret(entry: str) -> bool:
    """Return whether NAME=VALUE, or a NAME that takes its value from this process, is a credential."""
    name, has_value, value = entry.partition("=")
    return is_credential(name, value if has_value else os.environ.get(name))


def _mount(volume: str) -> str:
    """Return a volume as HOST:CONTAINER. A folder that is given alone keeps its path in the container."""
    return volume if ":" in volume else ":".join([str(absolute(volume))] * 2)
