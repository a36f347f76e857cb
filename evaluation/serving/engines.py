"""Build the command line and the environment that start each inference engine."""

import os
import sys
from pathlib import Path

from batchyard.evaluation import system_checks
from batchyard.evaluation.serving.protocols import KEY_VARIABLE
from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.hpc_tech.containers import LIKE_APPTAINER, overriding_copies
from batchyard.hpc_tech.ranks import free_port
from batchyard.models.locate import is_whole
from batchyard.models.source import ModelSource
from batchyard.spec.cluster import Container
from batchyard.spec.spec import PlannedSpec

HOST = "127.0.0.1"
_PROGRAMS = {
    "transformers": [sys.executable, "-m", "transformers.cli.transformers", "serve"],
    "vllm": ["vllm", "serve"],
    "tgi": ["text-generation-launcher"],
}
_DTYPES = {"auto": None, "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_TGI_MOST_REQUESTS = 128
# An engine that sees these variables would act as one rank of a training job.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
# With a key that the client lacks, an engine passes its health check and then refuses every request.
_KEY_VARIABLES = ("VLLM_API_KEY", "API_KEY")


def program(spec: PlannedSpec) -> list[str]:
    """Return the command that starts the engine, without its options."""
    return ServingSpec.of(spec).program or _PROGRAMS[ServingSpec.of(spec).engine]


def served_name(spec: PlannedSpec) -> str:
    """Return the name by which requests must ask the server for the model."""
    model = spec.model
    assert model.name is not None
    if ServingSpec.of(spec).url:
        return model.name
    name, revision = _model(spec)
    return f"{name}@{revision}" if revision and ServingSpec.of(spec).engine == "transformers" else name


def _model(spec: PlannedSpec) -> tuple[str, str | None]:
    """Return the model's name and revision as the engine must be given them to load the pinned commit."""
    source = ModelSource(spec)
    if ServingSpec.of(spec).engine == "tgi" and is_whole(source.folder):
        # Offline, TGI's router finds a cached snapshot only through a branch name, so it is given the folder.
        return str(source.folder), None
    return source.name, spec.model.revision


def has_chat_template(spec: PlannedSpec) -> bool | None:
    """Return whether the model has a chat template, or None if its files are not on this machine."""
    return system_checks.has_chat_template(folder) if (folder := ModelSource(spec).folder) else None


def command(spec: PlannedSpec, port: int) -> list[str]:
    """Return the server's whole command line. An option in `serving.arguments` replaces ours of the same name."""
    serving, name, gpus = ServingSpec.of(spec), served_name(spec), max(1, spec.placement.gpus_per_node)
    revision = _model(spec)[1]
    options: dict[str, object] = {"port": port, "dtype": _DTYPES[spec.model.precision]}
    if serving.engine == "tgi":
        arguments = ["--model-id", name]
        options |= {
            "hostname": HOST,
            "revision": revision,
            "num-shard": gpus,
            "max-total-tokens": serving.max_length,
            "max-concurrent-requests": max(_TGI_MOST_REQUESTS, *serving.concurrency),
            # Their defaults would clash between two servers on one node.
            "master-port": free_port(),
            "shard-uds-path": f"/tmp/batchyard-tgi-{port}",
        }
    elif serving.engine == "vllm":
        # Every repeat sends the same prompts, which a prefix cache would not compute again.
        arguments = [name] + ["--no-enable-prefix-caching"] * ("--enable-prefix-caching" not in serving.arguments)
        options |= {
            "host": HOST,
            "revision": revision,
            "tensor-parallel-size": gpus,
            "max-model-len": serving.max_length,
        }
    else:
        arguments = [name]
        options |= {
            "host": HOST,
            "device": "cpu" if spec.resources.gpus_per_node == 0 else None,
            "attn-implementation": spec.model.attention,
            "max-model-len": serving.max_length,
        }
    given = {argument.partition("=")[0] for argument in serving.arguments}
    for option, value in options.items():
        if value is not None and f"--{option}" not in given:
            arguments += [f"--{option}", str(value)]
    return [*program(spec), *arguments, *serving.arguments]


def environment(spec: PlannedSpec) -> dict[str, str]:
    """Return the server's environment variables, which point it at this process's Hub cache, also in a container."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # TGI's router knows the cache only by its older name.
    cache = dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), HF_HUB_CACHE)
    defaults = {"PYTHONUNBUFFERED": "1", "VLLM_NO_USAGE_STATS": "1"}
    if ServingSpec.of(spec).engine == "tgi":
        # TGI stops if its metrics' port is taken. Releases without that port would refuse it as an option.
        defaults |= {"PREFIX_CACHING": "0", "PROMETHEUS_PORT": str(free_port())}
    if key := os.environ.get(KEY_VARIABLE):
        defaults |= {name: key for name in _KEY_VARIABLES if name in os.environ}
    dropped = (*_RANK_VARIABLES, *_KEY_VARIABLES)
    env = defaults | {name: value for name, value in os.environ.items() if name not in dropped} | cache
    if {Path(word).name for word in program(spec)} & set(LIKE_APPTAINER):
        folders = [Path(HF_HUB_CACHE), Path(str(spec.model.name))]
        env |= _into_image(env, [*defaults, *cache, "HF_HUB_OFFLINE"], folders)
    return env


def _into_image(env: dict[str, str], names: list[str], folders: list[Path]) -> dict[str, str]:
    """Return the variables that make Apptainer or Singularity mount `folders`, and let `names` override the image's."""
    copies = overriding_copies(Container(image="any"), {name: env[name] for name in names if name in env})
    added = {name: value for name, value in copies.items() if name not in env}
    mounts = [str(path) for path in folders if path.is_absolute() and path.is_dir() and not set(str(path)) & set(":,")]
    # Apptainer reads Singularity's variable only where its own is unset.
    before = env.get("APPTAINER_BIND") or env.get("SINGULARITY_BIND")
    if mounts:
        added |= dict.fromkeys(("APPTAINER_BIND", "SINGULARITY_BIND"), ",".join(filter(None, [before, *mounts])))
    return added
