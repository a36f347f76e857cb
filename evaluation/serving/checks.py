"""Checks of a serving benchmark, made before it is submitted."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from batchyard.evaluation.serving import arguments, engines
from batchyard.evaluation.serving.prompts import fingerprint, read_prompts
from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.hpc_tech.storage import project_root
from batchyard.models.checks import check_installed, check_model
from batchyard.models.positions import check_positions
from batchyard.models.source import ModelSource
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.cluster import Software
from batchyard.spec.errors import Level, Problem
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec, Spec

_ADDRESS_OPTIONS = ("--host", "--hostname", "--port")


def locate(spec: Spec) -> keys.Tree:
    """Make the `serving` paths absolute, fingerprint their files for the run's id, and shorten a rehearsal."""
    serving = ServingSpec.of(spec)
    if serving.prompts:
        serving = serving.model_copy(update={"prompts": str(absolute(serving.prompts))})
    if spec.rehearse:
        serving = serving.model_copy(update={"repeats": 1, "requests": max(serving.concurrency)})
    serving = serving.model_copy(update={"arguments": arguments.with_full_paths(serving.arguments)})
    root = Root.locate(spec.root, project_root(spec.cluster))
    named = arguments.fingerprint_files(serving.arguments, str(root.dir), remember=not spec.dry_run)
    return {"serving": serving, "fingerprints": {"prompts": fingerprint(read_prompts(serving)), **named}}


def check(spec: PlannedSpec) -> Iterator[Problem]:
    serving, placement = ServingSpec.of(spec), spec.placement
    yield from check_installed("serving", "aiohttp")
    for key, count in (("nodes", placement.nodes), ("ranks_per_node", placement.ranks_per_node)):
        if count > 1:
            fix = "Leave it out. resources.gpus_per_node spreads the model over a node's GPUs."
            yield Problem(f"resources.{key}", count, "one process starts the server and sends the requests", fix)
    if len(set(serving.concurrency)) < len(serving.concurrency):
        yield Problem("serving.concurrency", serving.concurrency, "names a value twice", "Use serving.repeats.")
    if serving.requests < (most := max(serving.concurrency)):
        reason, fix = f"too few to have {most} under way at once", f"Raise it to a few times {most}."
        yield Problem("serving.requests", serving.requests, reason, fix)
    if serving.max_length and serving.max_new_tokens >= serving.max_length:
        reason = f"leaves no tokens for a prompt in serving.max_length={serving.max_length}"
        yield Problem("serving.max_new_tokens", serving.max_new_tokens, reason, "Lower it.")
    if spec.model.name is None:
        yield Problem("model.name", None, "is required", "Give a model, or the name that the server has for its own.")
    else:
        yield from _check_address(spec, serving.url) if serving.url else _check_server(spec)


def _check_address(spec: PlannedSpec, url: str) -> Iterator[Problem]:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url or "?" in url:
        reason = "may hold a password or key, which would be written to spec.yaml"
        yield Problem("serving.url", None, reason, "Give the address alone, and export SERVING_API_KEY.")
    elif not is_valid:
        yield Problem("serving.url", url, "is not an address", "Write it like http://127.0.0.1:8000.")
    for key in ("program", "arguments", "max_length"):
        if value := getattr(ServingSpec.of(spec), key):
            reason = "has no effect on a server that is already running"
            yield Problem(f"serving.{key}", value, reason, "Leave it out.", "server", "warning")


def _check_server(spec: PlannedSpec) -> Iterator[Problem]:
    serving = ServingSpec.of(spec)
    for key in ("random_weights", "quantization", "tokenizer"):
        if (value := getattr(spec.model, key)) not in (None, False, "none"):
            fix = "Give the engine's own option in serving.arguments."
            yield Problem(f"model.{key}", value, "is not passed on to a server", fix)
    yield from check_model(spec)
    yield from check_positions(spec, "serving.max_length", serving.max_length or 0)
    yield from _check_program(spec)
    if serving.chat and engines.has_chat_template(spec) is False:
        yield Problem("serving.chat", "true", "the model has no chat template", "Leave it out.", "server")
    if ModelSource(spec).base:
        reason = f"is an adapter, and {serving.engine} needs whole weights"
        fix = "Merge it into its base model with action=prepare prepare.merge=true."
        yield Problem("model.name", spec.model.name, reason, fix, "model")
    if serving.engine == "tgi" and spec.model.precision == "fp32":
        yield Problem("model.precision", "fp32", "TGI does not offer it", "Use bf16 or fp16.")
    if serving.engine == "transformers" and spec.placement.gpus_per_node > 1:
        reason, fix = "`transformers serve` runs on one GPU at a time", "Ask for one, or use serving.engine=vllm."
        yield Problem("resources.gpus_per_node", spec.placement.gpus_per_node, reason, fix, "idle-gpus", "warning")
    for argument in serving.arguments:
        if argument.partition("=")[0] == "--api-key":
            fix = "Leave it out: a server that the job starts listens on loopback only."
            yield Problem("serving.arguments", "--api-key", "a key would be written to spec.yaml", fix, "secrets")
        if argument.partition("=")[0] == "--revision":
            yield Problem(
                "serving.arguments", argument, "would serve another commit than the run's", "Use model.revision."
            )
        if argument.partition("=")[0] in _ADDRESS_OPTIONS:
            yield Problem("serving.arguments", argument, "the job chooses the server's address", "Leave it out.")


def _check_program(spec: PlannedSpec) -> Iterator[Problem]:
    serving, name = ServingSpec.of(spec), engines.program(spec)[0]
    if serving.engine == "transformers" and not serving.program:
        yield from check_installed("transformers-serve", "torch", "transformers", "fastapi", "uvicorn", "openai")
    elif not shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])):
        # Only warn if the job's set-up may put it on the PATH, or if this dry run may be on another machine.
        cluster = spec.cluster
        may_load = cluster.setup or cluster.software != Software() or "PATH" in spec.env | cluster.env
        level: Level = "warning" if may_load or spec.dry_run else "error"
        fix = "Install it, or give the command that starts it as serving.program=[...]."
        yield Problem("serving.engine", serving.engine, f"{name} is not on the PATH here", fix, "server", level)
