"""How each engine is started."""

import os
import sys
from pathlib import Path

from batchyard.evaluation.serving.protocols import KEY_VARIABLE
from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.hpc_tech.containers import LIKE_APPTAINER, overriding_copies
from batchyard.hpc_tech.ranks import free_port
from batchyard.models.locate import is_whole
from batchyard.models.source import ModelSource
from batchyard.runs import files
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
# An engine that finds these takes itself for one rank of a training job.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
# With a key that the client lacks, an engine passes its health check and then refuses every request.
_KEY_VARIABLES = ("VLLM_API_KEY", "API_KEY")


def program(spec: PlannedSpec) -> list[str]:
    return ServingSpec.of(spec).program or _PROGRAMS[ServingSpec.of(spec).engine]


def served_name(spec: PlannedSpec) -> str:
    """What the server calls the model."""
    model = spec.model
    assert model.name is not None
    if ServingSpec.of(spec).url:
        return model.name
    name, revision = _model(spec)
    return f"{name}@{revision}" if revision and ServingSpec.of(spec).engine == "transformers" else name


def _model(spec: PlannedSpec) -> tuple[str, str | None]:
    """The name and the revision under which the engine finds the pinned model."""
    source = ModelSource(spec)
    if ServingSpec.of(spec).engine == "tgi" and is_whole(source.folder):
        # Offline, its router finds a snapshot only by way of a branch.
        return str(source.folder), None
    return source.name, spec.model.revision


def has_chat_template(spec: PlannedSpec) -> bool | None:
    """None if the model's files are not on this machine."""
    if not (folder := ModelSource(spec).folder):
        return None
    in_config = (files.read_json(folder / "tokenizer_config.json") or {}).get("chat_template")
    return bool(in_config) or any(folder.glob("chat_template.*"))


def command(spec: PlannedSpec, port: int) -> list[str]:
    serving, name, gpus = ServingSpec.of(spec), served_name(spec), max(1, spec.placement.gpus_per_node)
    revision = _model(spec)[1]
    options: dict[str, object] = {"port": port, "dtype": _DTYPES[spec.model.precision]}
    if serving.engine == "tgi":
        words = ["--model-id", name]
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
        words = [name] + ["--no-enable-prefix-caching"] * ("--enable-prefix-caching" not in serving.arguments)
        options |= {
            "host": HOST,
            "revision": revision,
            "tensor-parallel-size": gpus,
            "max-model-len": serving.max_length,
        }
    else:
        words = [name]
        options |= {
            "host": HOST,
            "device": "cpu" if spec.resources.gpus_per_node == 0 else None,
            "attn-implementation": spec.model.attention,
            "max-model-len": serving.max_length,
        }
    given = {word.partition("=")[0] for word in serving.arguments}
    for option, value in options.items():
        if value is not None and f"--{option}" not in given:
            words += [f"--{option}", str(value)]
    return [*program(spec), *words, *serving.arguments]


def environment(spec: PlannedSpec) -> dict[str, str]:
    """The server's variables. It looks for its model where this process does, also from within an image."""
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
    """Variables that make Apptainer or Singularity mount these folders, and put these names before the image's."""
    copies = overriding_copies(Container(image="any"), {name: env[name] for name in names if name in env})
    added = {name: value for name, value in copies.items() if name not in env}
    mounts = [str(path) for path in folders if path.is_absolute() and path.is_dir() and not set(str(path)) & set(":,")]
    # Apptainer reads Singularity's variable only where its own is unset.
    before = env.get("APPTAINER_BIND") or env.get("SINGULARITY_BIND")
    if mounts:
        added |= dict.fromkeys(("APPTAINER_BIND", "SINGULARITY_BIND"), ",".join(filter(None, [before, *mounts])))
    return added
