"""Run a user's trainer inside a run: resume from the last complete checkpoint, and save the model to `model/`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from batchyard.hpc_tech.devices import peers_of_this_world
from batchyard.models.locate import has_tokenizer
from batchyard.runs import files
from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.runs.scripts import SUMMARY
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec
from batchyard.training.final_model import put_in_place, save_for_use
from batchyard.training.recovery import Recovery
from batchyard.training.scripts.log import StepLog
from batchyard.training.scripts.settings import objections


def train_in_run(trainer: Any, context: Context, started_by: int, start: str | None, options: dict[str, Any]) -> Any:
    """Train with the run's logging and recovery, and return what `trainer.train` returns.

    `started_by` is the rank of the run that started this process. `start` is the checkpoint to resume from while the
    run has none of its own.
    """
    spec, arguments = load_spec(context.run.spec_file), trainer.args
    context.peers = peers_of_this_world(spec)
    _refuse_unsuited(trainer, spec, context, started_by)
    context.begin("starting")
    # Keep at least two checkpoints, so that there is one to fall back on.
    limit = 1 if arguments.save_strategy == "no" else arguments.save_total_limit
    keep = limit and max(limit, 2)
    checkpoints = Checkpoints(context, keep, stays=lambda step: step == trainer.state.best_global_step)
    checkpoint = checkpoints.latest_whole()
    if checkpoint and checkpoint.world_size != context.world_size:
        raise RunError(
            f"{checkpoint.dir.name} was saved by {checkpoint.world_size} ranks, and on {context.world_size} the "
            "script's steps would hold other examples. Resume it on as many as before."
        )
    context.resume_from(checkpoint.step if checkpoint else 0)
    log = StepLog(trainer, context)
    recovery = Recovery(
        trainer, spec, checkpoints, before_saving=log.write, validation_seconds=lambda: log.validation_seconds
    )
    checkpoints.dir.mkdir(exist_ok=True)
    # Without its restored state, early stopping would forget how long it has waited.
    with _set(arguments, output_dir=str(checkpoints.dir), restore_callback_states_from_checkpoint=True), log.attached():
        output = recovery.train(str(checkpoint.dir) if checkpoint else start, **options)
    log.write()
    context.begin("saving the model")
    _keep_model(trainer, context)
    if context.rank == 0:
        context.attempt.write(SUMMARY, log.summary())
    context.peers.barrier()
    return output


def _refuse_unsuited(trainer: Any, spec: PlannedSpec, context: Context, started_by: int) -> None:
    starters, has_trained = zip(*context.peers.gather((started_by, context.attempt.read(SUMMARY))), strict=True)
    if any(has_trained):
        raise RunError("a run has one set of checkpoints, and so one batchyard.train. Make a pipeline of the two.")
    if len(set(starters)) != spec.placement.ranks:
        raise RunError(
            f"the trainer joins {len(set(starters))} of the run's {spec.placement.ranks} ranks, so each would train "
            "alone. On the CPU, give its arguments use_cpu=True. A launcher must join all the nodes."
        )
    if found := list(objections(trainer)):
        raise RunError(f"batchyard.train refuses the trainer's settings. {' '.join(found)}")


@contextlib.contextmanager
def _set(arguments: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(arguments, name) for name in values}
    vars(arguments).update(values)
    try:
        yield
    finally:
        vars(arguments).update(before)


def _keep_model(trainer: Any, context: Context) -> None:
    unfinished = context.run_dir / ".model"
    if trainer.is_fsdp_enabled:
        # With a sharded state dict, Trainer saves nothing.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    save_for_use(trainer, unfinished)
    if context.rank == 0:
        if not has_tokenizer(unfinished):
            _add_tokenizer(getattr(trainer.model, "name_or_path", ""), unfinished)
        files.follow_umask(unfinished)
        put_in_place(unfinished, context.run)


def _add_tokenizer(origin: str, folder: Path) -> None:
    """Save the starting model's tokenizer, if it is on disk. Later runs need one, and the trainer had none."""
    with contextlib.suppress(OSError, ValueError):
        transformers.AutoTokenizer.from_pretrained(origin, local_files_only=True).save_pretrained(folder)
        print(f"The trainer has no processing_class, so the model is saved with the tokenizer of {origin}.")
