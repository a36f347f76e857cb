"""Check before the queue that the model and its tokenizer will load where the job runs."""

import dataclasses
import importlib.util
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools.inputs import SAMPLE_PREFIX
from batchyard.models import hub, locate, steps
from batchyard.models.shape import ModelShape, read_header, read_shape
from batchyard.models.source import SAMPLES, ModelSource, folder_of, sample_like, tokenizer_commit, tokenizer_folder
from batchyard.models.weight_names import MEND_WEIGHTS, find_misfit
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, has_error, nearest
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec


def model_folder(spec: PlannedSpec) -> Path | None:
    """Return the folder of the model's full weights, which for an adapter is its base's."""
    return ModelSource(spec).weights_folder if spec.model.name else None


def model_shape(spec: PlannedSpec) -> ModelShape | None:
    folder = model_folder(spec) or (spec.model.name and sample_like(ModelSource(spec).weights[0]))
    return read_shape(folder) if folder else None


def check_model(spec: PlannedSpec, *, needs_gpu: bool = True, only_translates: bool = False) -> Iterator[Problem]:
    """Check the model's files, precision and GPUs. With `only_translates`, it may be an encoder-decoder."""
    name, node = spec.model.name, spec.placement.node
    if name is None:
        yield Problem("model.name", None, "is required", "Give a Hub id, a folder or a run's id.")
        return
    yield from (problems := list(_check_presence(spec, name)))
    source = ModelSource(spec)
    if not has_error(problem for problem in problems if problem.check not in spec.skip_checks):
        yield from filter(None, [source.find_change()])
    if source.is_encoder_decoder and not only_translates:
        reason = "is an encoder-decoder model. Those only translate here, and training them is out of scope"
        fix = "Score it with experiment=mt-eval or as baseline.name; for anything else, name a causal language model."
        yield Problem("model.name", name, reason, fix, "model")
    if source.quantization:
        yield from check_installed("qlora", "bitsandbytes")
    if spec.model.precision == "bf16" and spec.placement.gpus_per_node and node and not node.bf16:
        reason = f"{node.gpu or 'this GPU'} has no bf16"
        yield Problem("model.precision", "bf16", reason, "Use model.precision=fp16.", "precision")
    left_unsaid = not spec.placement.gpus_per_node and spec.resources.gpus_per_node is None
    if needs_gpu and spec.cluster.scheduler == "slurm" and left_unsaid:
        reason, fix = "no GPU is asked for, so the model runs on CPUs", "Set it, to 0 if that is meant."
        yield Problem("resources.gpus_per_node", None, reason, fix, "no-gpus", "warning")


def _check_presence(spec: PlannedSpec, name: str) -> Iterator[Problem]:
    internet = spec.cluster.internet
    yield from (of_step := list(steps.check_step(spec)))
    if spec.model.run_name in spec.awaited or has_error(of_step):
        # An awaited run's own checks have looked at the model that it starts from.
        pass
    elif spec.model.random_weights or name.startswith(SAMPLE_PREFIX):
        yield from _check_config_alone(spec, name)
    else:
        yield from (problems := _check_files(name, spec.root, spec.model.revision, internet))
        if not problems and (source := ModelSource(spec)).base:
            yield from _check_files(source.base, spec.root, source.base_revision, internet)
    if (tokenizer := spec.model.tokenizer) and not tokenizer_folder(spec):
        if locate.is_hub_id(tokenizer):
            found = _check_download(tokenizer, tokenizer_commit(spec), internet)
            yield from (dataclasses.replace(problem, key="model.tokenizer") for problem in found)
        else:
            fix = "Name a folder, a run or a Hub id that has one."
            yield Problem("model.tokenizer", tokenizer, "has no tokenizer", fix, "model")


def _check_config_alone(spec: PlannedSpec, name: str) -> Iterator[Problem]:
    folder = folder_of(name, spec.root, spec.model.revision)
    if name.startswith(SAMPLE_PREFIX) and name not in SAMPLES:
        yield Problem("model.name", name, "no such sample", nearest(name, SAMPLES))
    elif not spec.model.random_weights:
        yield Problem("model.name", name, "is a config with no weights", "Add model.random_weights=true.")
    elif spec.model.step is not None:
        reason, fix = f"would throw away the weights of {name}", "Leave it out, to go on from that checkpoint."
        yield Problem("model.random_weights", "true", reason, fix, "model")
    elif folder is None:
        yield from _check_download(name, spec.model.revision, spec.cluster.internet)
    elif not (folder / "config.json").exists():
        yield Problem("model.name", name, f"{folder} has no config.json", check="model")
    elif name in SAMPLES and not spec.data.random_examples:
        yield Problem("model.name", name, "has no tokenizer", "Add data.random_examples=1000, or name a real model.")


@remembered
def _check_files(name: str, root: str, revision: str | None, internet: bool) -> tuple[Problem, ...]:
    folder, on_hub = folder_of(name, root, revision), not Path(name).is_absolute()
    if run := locate.source_run(name, Root(Path(root))):
        on_hub = False
        if not (folder and folder.is_dir()):
            fix = f"Wait until it completes, or queue both as a pipeline. {steps.offer(run)}".strip()
            return (Problem("model.name", name, "this run has saved no model", fix, "model"),)
    if on_hub and not locate.is_downloaded(folder):
        return tuple(_check_download(name, revision, internet))
    assert folder is not None
    if closed := [path for path in locate.weight_files(folder) if path.exists() and not os.access(path, os.R_OK)]:
        fix = f"Ask its owner to run: chmod -R g+rX {shlex.quote(str(folder))}"
        return (Problem("model.name", name, f"you may not read {closed[0].name}", fix, "model"),)
    if damage := _find_damage(folder):
        return (Problem("model.name", name, damage, "Download or copy the model again.", "model"),)
    if not locate.adapter_base(folder) and (misfit := find_misfit(folder)):
        return (Problem("model.name", name, misfit, MEND_WEIGHTS, "model"),)
    return ()


def _check_download(name: str, revision: str | None, internet: bool) -> Iterator[Problem]:
    if internet:
        yield from hub.download_config(name, revision)
        return
    command = shlex.join(["hf", "download", name, *(["--revision", revision] if revision else [])])
    reason = "not in the Hugging Face cache, and the compute nodes are offline"
    yield Problem("model.name", name, reason, f"Run `{command}` first, or set cluster.internet=true.", "offline")


def _find_damage(folder: Path) -> str | None:
    config = files.read_json(folder / "config.json")
    if not (config or locate.adapter_base(folder)):
        return f"{folder} has no readable config.json"
    if not (weights := locate.weight_files(folder)):
        return f"{folder} has no weights"
    for path in weights:
        try:
            read_header(path) if path.suffix == ".safetensors" else path.stat()
        except FileNotFoundError:
            return f"{path.name} is missing"
        except (OSError, ValueError) as error:
            return f"{path.name} is damaged: {error}"
    if config and not locate.has_tokenizer(folder):
        return f"{folder} has no tokenizer"
    if (folder / "tokenizer.json").exists() and files.read_json(folder / "tokenizer.json") is None:
        return "tokenizer.json is damaged"
    return None


@remembered
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def check_installed(extra: str, *modules: str) -> Iterator[Problem]:
    """Refuse a run whose modules are not installed here, since jobs run this process's Python."""
    if missing := [module for module in modules if not _is_installed(module)]:
        fix = f"Install batchyard with its extra, as in: pip install '.[{extra}]'"
        yield Problem("", None, f"This Python lacks {', '.join(missing)}", fix, "packages")
