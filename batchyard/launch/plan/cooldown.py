"""Give a cooldown the settings of the run that it branches from, and its own schedule."""

from collections.abc import Mapping
from typing import Any, TypeVar

from batchyard.data_tools.inputs import SAMPLE_PREFIX
from batchyard.launch.compose.composer import Point
from batchyard.launch.plan.inputs import find_run, root_of
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.section import Section
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.spec.storage import load_spec
from batchyard.spec.trainer import TrainerSpec

_S = TypeVar("_S", bound=Section)

# The checkpoint's optimizer state and the cooldown's schedule decide these.
_FIXED_TRAINER_KEYS = (
    "learning_rate", "lr_scheduler_type", "warmup_steps", "max_steps", "max_tokens", "num_train_epochs",
    "optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
)  # fmt: skip
_SHAPE_OF_DECAY = ("decay_type", "min_lr_ratio")
# The data keys that a cooldown on other data still inherits: always, and if the task is the same.
_FOR_ANY_DATA = ("max_length", "exclude")
_FOR_SAME_TASK = ("task", "source_lang", "target_lang", "both_directions", "validation")


def branch_off(spec: Spec, point: Point, earlier: Mapping[str, PlannedSpec]) -> Spec:
    """Fill in a cooldown's spec. The earlier run wins over config files, and the command line over both."""
    parent = _parent(spec, earlier)
    sections = {
        name: _with_overrides(name, getattr(parent, name), getattr(spec, name), point)
        for name in ("model", "trainer", "peft", "deepspeed", "generation")
    }
    if "deepspeed" in point:
        sections["deepspeed"] = spec.deepspeed
    if "peft" in point:
        sections["peft"] = sections["peft"].model_copy(update={"method": spec.peft.method})
    _refuse_changes(parent, sections)
    from_checkpoint = {"name": spec.model.name, "revision": None, "tokenizer": None, "random_weights": None}
    sections["model"] = sections["model"].model_copy(update=from_checkpoint)
    sections["trainer"] = _with_schedule(sections["trainer"], parent.trainer, spec)
    data = _data(spec.data, parent.data, point)
    is_alike = all(getattr(data, key) == getattr(parent.data, key) for key in _FOR_SAME_TASK[:-1])
    keeps_prompt = is_alike and not any(key.partition(".")[0] == "prompt" for key in point)
    sections |= {"data": data, "prompt": parent.prompt if keeps_prompt else spec.prompt}
    sections |= {key: getattr(parent, key) for key in ("metrics", "metric_models") if not _is_overridden(key, point)}
    return spec.model_copy(update=sections)


def _parent(spec: Spec, earlier: Mapping[str, PlannedSpec]) -> PlannedSpec:
    root, name = root_of(spec), spec.model.run_name
    run_id = spec.model.step and (name if name in earlier else find_run(name, root))
    if not run_id:
        fix = (
            "Add model.name=RUN@STEP. For one run that ends with a cooldown, set trainer.lr_scheduler_type="
            "warmup_stable_decay and trainer.lr_scheduler_kwargs.num_decay_steps."
        )
        raise Refused(Problem("trainer.cooldown_steps", None, "needs a run's checkpoint to branch from", fix))
    parent = earlier.get(run_id) or load_spec(root.run(run_id).spec_file)
    if parent.action.run != spec.action.run:
        reason = f"was made by action={parent.action.name}, whose optimizer action={spec.action.name} cannot go on with"
        fix = "To train on from its weights alone, leave out trainer.cooldown_steps."
        raise Refused(Problem("model.name", spec.model.name, reason, fix))
    return parent


def _is_overridden(key: str, point: Point) -> bool:
    return any(given == key or given.startswith(f"{key}.") for given in point)


def _with_overrides(name: str, inherited: _S, own: _S, point: Point) -> _S:
    return inherited.model_copy(update={key: value for key, value in own if _is_overridden(f"{name}.{key}", point)})


def _refuse_changes(parent: PlannedSpec, sections: Mapping[str, Any]) -> None:
    fixed = {"trainer": _FIXED_TRAINER_KEYS, "peft": tuple(dict(parent.peft)), "model": ("precision", "quantization")}
    problems = [
        Problem(f"{name}.{key}", own, f"cannot change in a cooldown, and the earlier run has {theirs}", "Leave it out.")
        for name, keys in fixed.items()
        for key in keys
        if (own := getattr(sections[name], key)) != (theirs := getattr(getattr(parent, name), key))
    ]
    if problems:
        raise Refused(*problems)


def _with_schedule(trainer: TrainerSpec, parent: TrainerSpec, spec: Spec) -> TrainerSpec:
    """Return the trainer with a schedule that holds the learning rate up to the checkpoint, and then decays it."""
    first, length = spec.model.step or 0, spec.trainer.cooldown_steps or 0
    steps = max(1, round(first * length / (1 - length) if length < 1 else length))
    theirs = parent.lr_scheduler_kwargs or {}
    own = (trainer.lr_scheduler_kwargs or {}).items()
    shape = {key: value for key, value in own if key in _SHAPE_OF_DECAY or theirs.get(key) != value}
    return trainer.model_copy(
        update={
            "cooldown_steps": length,
            "max_steps": first + steps,
            "max_tokens": None,
            "warmup_steps": 0,
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"decay_type": "linear"} | shape | {"num_decay_steps": steps},
        }
        | {key: None for key in ("keep_steps", "run_name") if getattr(trainer, key) == getattr(parent, key)}
    )


def _data(own: DataSpec, theirs: DataSpec, point: Point) -> DataSpec:
    is_default = (own.path or "").startswith(SAMPLE_PREFIX) and not own.random_examples
    if is_default and not point.keys() & {"data", "data.path"}:
        return _with_overrides("data", theirs, own, point)
    keys = (*_FOR_ANY_DATA, *(_FOR_SAME_TASK if own.task in ("auto", theirs.task) else ()))
    unset = (key for key in keys if getattr(own, key) == getattr(DataSpec(), key) and f"data.{key}" not in point)
    inherited = {key: getattr(theirs, key) for key in unset}
    if own.exclude and "data.exclude" not in point:
        # A pipeline adds its test sets here, and they must not displace the earlier run's.
        sources = (*theirs.excluded_sources, *own.excluded_sources)
        inherited["exclude"] = list(dict.fromkeys(source.path for source in sources))
    return own.model_copy(update=inherited)
