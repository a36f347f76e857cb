"""Load the model as any other action does, and pass it to lm-evaluation-harness."""

import contextlib
import json
import numbers
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.data_tools.readers.arrow import cached_snapshot
from batchyard.evaluation.harness.answers import Answers
from batchyard.evaluation.harness.checks import find_data, fingerprint
from batchyard.evaluation.harness.settings import LmEvalSpec
from batchyard.evaluation.harness.tasks import FORMATS, with_paths
from batchyard.hpc_tech import devices
from batchyard.hpc_tech.side_environments import packages_of
from batchyard.models.loading import load_model
from batchyard.models.source import SUBMIT_AGAIN, ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

RESULTS_FILE = "lm_eval.json"
_PASSED_ON = {"num_fewshot", "limit", "apply_chat_template", "system_instruction", "gen_kwargs", "log_samples"}


def evaluate(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    """Run the tasks, write the harness's whole output to `lm_eval.json`, and return its scores as TASK/METRIC."""
    context.begin("starting")
    settings = LmEvalSpec.of(spec)
    if settings.include_path and fingerprint(Path(settings.include_path), spec.root) != spec.fingerprints["tasks"]:
        raise RunError(f"{settings.include_path} changed after submission. {SUBMIT_AGAIN}")
    # The harness's process pool would never end, as its workers inherit the rank's SIGTERM handler. The scores are the
    # same without it.
    os.environ["DISABLE_MULTIPROC"] = "1"
    sys.path.insert(0, str(packages_of(spec.environments["harness"])))
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import handle_non_serializable

    device = devices.connect(spec, context)
    source = ModelSource(spec).open(needs_hub=spec.cluster.internet)
    dtype = devices.DTYPES[devices.resolve_precision(spec.model.precision, device)]
    model = load_model(source, device, dtype, quantization=source.quantization).eval()
    # The harness would tie the output layer to the embedding again. If an adapter has untied them, that fails or
    # changes the model.
    model.tie_weights = lambda: None
    manager = TaskManager(include_path=settings.include_path)
    with tempfile.TemporaryDirectory() as scratch, _finding_staged_data(settings):
        answers = Answers(Path(scratch), context, to_seconds(spec.recovery.save_every))
        model.get_output_embeddings().register_forward_pre_hook(answers.before_each_pass)
        context.begin("answering")
        results = simple_evaluate(
            HFLM(model, tokenizer=source.load_tokenizer(), batch_size=settings.batch_size),
            tasks=manager.match_tasks(settings.tasks),
            task_manager=manager,
            use_cache=answers.prefix,
            fewshot_as_multiturn=settings.apply_chat_template,
            confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
            **settings.model_dump(include=_PASSED_ON, exclude_none=True),
        )
    text = json.dumps(results, indent=2, default=handle_non_serializable, ensure_ascii=False)
    files.write_text(context.run_dir / RESULTS_FILE, text)
    answers.discard()
    return dict(_figures(results))


def _figures(results: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield each score as (TASK/METRIC, value). A group that has its own scores stands for its members."""

    def figures_of(name: str) -> dict[str, float]:
        found = results["results"].get(name, {}).items()
        return {key: float(value) for key, value in found if "," in key and isinstance(value, numbers.Real)}

    members = {one for group, own in results["group_subtasks"].items() if figures_of(group) for one in own}
    for name in (name for name in results["results"] if name not in members):
        yield from ((f"{name}/{key.removesuffix(',none')}", value) for key, value in figures_of(name).items())


@contextlib.contextmanager
def _finding_staged_data(settings: LmEvalSpec) -> Iterator[None]:
    """Patch `datasets.load_dataset` to find the data that `stage` has copied to the site.

    Offline, `datasets` does not look in the Hub's cache by itself.
    """
    import datasets

    usual = datasets.load_dataset

    def load_dataset(path: str, name: str | None = None, **options: Any) -> Any:
        if path in FORMATS:
            options["data_files"] = with_paths(options.get("data_files"), lambda one: find_data(one, settings))
            return usual(path, name, **options)
        try:
            return usual(find_data(path, settings) if Path(path).is_absolute() else path, name, **options)
        except Exception as error:
            with contextlib.suppress(OSError, ValueError):
                folder, own_files = cached_snapshot(path, name, options.pop("revision", None))
                return usual(folder, name, **{"data_files": own_files} | options)
            said = str(error).strip().partition("\n")[0]
            raise RunError(f"the data set {path} cannot be loaded: {said}") from None

    datasets.load_dataset = load_dataset
    try:
        yield
    finally:
        datasets.load_dataset = usual
