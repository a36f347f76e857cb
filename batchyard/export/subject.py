"""The model that is exported, and the runs that made it."""

from dataclasses import dataclass
from pathlib import Path

from batchyard.models import locate, steps
from batchyard.models.ancestry import ancestry
from batchyard.models.source import ModelSource
from batchyard.runs.folder import Run
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.model import DeepSpeedSpec, ModelSpec, PeftSpec, with_step
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class Subject:
    """The model to export, with the chain of runs that made it."""

    # RUN or RUN@STEP, as in `model.name`.
    name: str
    run: Run
    source: ModelSource
    # From the first run to this one. A run whose folder is gone has no spec.
    chain: list[tuple[Run, PlannedSpec | None]]

    @classmethod
    def of(cls, run: Run, step: int | None = None) -> "Subject":
        """Find the model of a run, or of its checkpoint at `step`. Raises `Refused` if it is missing or has changed."""
        spec, name = load_spec(run.spec_file), with_step(run.id, step)
        if not spec.leaves_model:
            fix = f"Export the run that it took its model from, {spec.model.name}." if _takes_run(run, spec) else ""
            raise Refused(Problem(run.id, None, "leaves no model", fix))
        if step is None and not run.is_completed():
            raise Refused(Problem(run.id, None, "has not completed", f"`status` says why. {steps.offer(run)}".strip()))
        if fault := steps.find_fault(run, ModelSpec(name=name)):
            raise Refused(Problem(name, None, fault.reason, fault.fix))
        reading = {"model": ModelSpec(name=name), "peft": PeftSpec(), "deepspeed": DeepSpeedSpec()}
        source = ModelSource(spec.model_copy(update={**reading, "root": str(run.root.dir), "fingerprints": {}}))
        if not locate.is_downloaded(source.folder):
            raise Refused(Problem(name, None, f"has no whole model in {source.folder or run.dir}"))
        if Path(source.base or "").is_absolute() and not Path(str(source.base)).is_dir():
            fix = f"Put it back, or name a copy as base_model_name_or_path in {source.folder}/adapter_config.json."
            raise Refused(Problem(name, None, f"is an adapter, and its base {source.base} is gone", fix))
        if change := source.find_change():
            raise Refused(Problem(name, None, change.reason, change.fix))
        return cls(name, run, source, list(ancestry(run.id, run.root, {}))[::-1])

    @property
    def trainings(self) -> list[tuple[Run, PlannedSpec]]:
        """The runs of the chain that trained the model, in order, each with its spec."""
        return [(run, spec) for run, spec in self.chain if spec and spec.action.trains]

    @property
    def last(self) -> PlannedSpec:
        """The spec of the last training run, whose prompts the model expects. If none trained it, this run's spec."""
        return self.trainings[-1][1] if self.trainings else self.source.spec

    @property
    def origin(self) -> ModelSpec:
        """The model that the first run of the chain began from."""
        run, spec = self.chain[0]
        return spec.model if spec else ModelSpec(name=run.id)

    @property
    def precision(self) -> str:
        """The precision that the model was last trained or copied in, or else the one that it is stored in."""
        for run, spec in reversed(self.chain):
            if spec and spec.model.precision != "auto":
                return spec.model.precision
            if spec and spec.action.trains:
                # A run does not record whether its GPU had bf16, but the GPUs of all the shipped sites do.
                return "bf16" if had_gpu(run, spec) else "fp32"
        return self.stored_precision

    @property
    def stored_precision(self) -> str:
        config = self.source.config
        return _PRECISIONS.get(str(config.get("dtype") or config.get("torch_dtype")), "fp32")


def device_names(run: Run) -> list[str]:
    return sorted({one["device"] for attempt in run.attempts() for one in attempt.read("devices") or []})


def had_gpu(run: Run, spec: PlannedSpec) -> bool:
    names = device_names(run)
    return any(not name.startswith("CPU") for name in names) if names else spec.placement.gpus_per_node > 0


def _takes_run(run: Run, spec: PlannedSpec) -> bool:
    """Return whether this run's model is the output of another run."""
    return "model" in spec.action.reads and locate.source_run(str(spec.model.name), run.root) is not None
