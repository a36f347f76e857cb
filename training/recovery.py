"""Save, stop and resume any Transformers trainer: ours, TRL's, or one in a user's script."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from batchyard.runs.checkpoints import Checkpoints
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import Interrupted, RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.loss_watch import LossWatch
from batchyard.training.saving import Saver

# The speed of a slow shared file system, which is assumed until a save has been timed.
_ASSUMED_BYTES_PER_SECOND = 300e6
_CHECKPOINT_BYTES_PER_PARAMETER = 16


@contextlib.contextmanager
def attached(trainer: Any, callback: TrainerCallback, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """Add a callback to a trainer and wrap the named methods, for this block.

    Each wrapper gets the original method as its first argument.
    """
    if missing := [name for name in wrappers if not hasattr(trainer, name)]:
        raise RunError(f"this Transformers has no Trainer.{missing[0]}. Use the version that batchyard installs.")
    own = {name: vars(trainer)[name] for name in wrappers.keys() & vars(trainer).keys()}
    for name, wrapper in wrappers.items():
        setattr(trainer, name, functools.partial(wrapper, getattr(trainer, name)))
    trainer.add_callback(callback)
    try:
        yield
    finally:
        trainer.remove_callback(callback)
        for name in wrappers:
            delattr(trainer, name)
        vars(trainer).update(own)


class Recovery(TrainerCallback):
    """Has a trainer save into the run's folder and stop when told to. All ranks make it and call `train` together."""

    def __init__(
        self,
        trainer: Any,
        spec: PlannedSpec,
        checkpoints: Checkpoints,
        *,
        before_saving: Callable[[], None],
        validation_seconds: Callable[[], float],
        in_background: bool = False,
    ) -> None:
        """Set `in_background` only for a trainer that writes its files through `saver`."""
        self._trainer, self._spec, self._checkpoints, self._context = trainer, spec, checkpoints, checkpoints.context
        self._before_saving, self._validation_seconds = before_saving, validation_seconds
        self._in_background = in_background
        self.saver = Saver(checkpoints, spec.placement, self._expect_save_to_take)
        self._watch = LossWatch(spec, checkpoints)
        self._closed_step = self._saved_step = 0
        self._saved_at = time.monotonic()
        self._has_epoch_ended = self._is_stopping = self._had_finished = False

    def train(self, resume_from: str | None, **options: Any) -> Any:
        """Train to the end, or save and raise: `Interrupted` if told to stop, `RunError` if the loss diverges."""
        # A callback cannot resume or save, so these private methods are wrapped. Recovery relies on no others.
        wrappers: dict[str, Callable[..., Any]] = {
            "_run_epoch": self._run_epoch,
            "_maybe_log_save_evaluate": self._end_step,
            "_save_checkpoint": self._save_checkpoint,
            "_get_output_dir": lambda method, trial: str(self._checkpoints.staging_dir),
        }
        try:
            with attached(self._trainer, self._watch), attached(self._trainer, self, **wrappers):
                return self._trainer.train(resume_from_checkpoint=resume_from, **options)
        except Exception:
            # The checkpoint that is being written is from before the failure, and worth having.
            with self._context.busy("saving"), contextlib.suppress(Exception):
                self.saver.wait()
            raise

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._closed_step = self._saved_step = state.global_step
        stored = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
        is_own = (self._checkpoints.dir / f"checkpoint-{state.global_step}").is_dir()
        self._had_finished = state.global_step >= state.max_steps or (is_own and stored.get("should_training_stop"))
        self._expect_save_to_take(self._first_guess_of_save_seconds())
        if self._watch.stops_run:
            raise self._watch.error()
        self._context.stop_if_asked()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._has_epoch_ended = True

    def _run_epoch(self, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Trainer would keep training when it is resumed from its last step, or from where it stopped early.
        if self._had_finished:
            self._trainer.control.should_training_stop = True
        else:
            run(*args, **kwargs)

    def _end_step(self, log_save_evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Log and validate, then save or stop if due. Trainer calls this after each step and again after an epoch."""
        state, control = self._trainer.state, self._trainer.control
        is_last_call, self._has_epoch_ended = self._has_epoch_ended, False
        ends_epoch = control.should_training_stop or control.should_epoch_stop or float(state.epoch).is_integer()
        if ends_epoch and not is_last_call:
            # Put off saving until the second call, or a resumed run would skip the epoch's validation.
            is_due, control.should_save = control.should_save, False
            log_save_evaluate(*args, **kwargs)
            control.should_save = is_due
            return
        log_save_evaluate(*args, **kwargs)
        if state.global_step != self._closed_step:
            self._close_step()

    def _close_step(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        self._closed_step = state.global_step
        self.saver.raise_if_failed()
        self._is_stopping = self._context.should_stop()
        saves = self._is_stopping or trainer.control.should_save or self._is_time_to_save()
        if saves or trainer.control.should_training_stop:
            # The rows that are still held back may show a divergence.
            self._before_saving()
        if has_diverged := self._watch.stops_run:
            saves = self._is_stopping = True
        self._context.step_done(state.global_step, state.max_steps)
        if saves and self._saved_step != state.global_step:
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
            # A callback may read the checkpoint, which a thread may not have written yet.
            if not self._in_background:
                trainer.control = trainer.callback_handler.on_save(trainer.args, state, trainer.control)
        if has_diverged:
            raise self._watch.error()
        if self._is_stopping:
            raise Interrupted

    def _is_time_to_save(self) -> bool:
        if self._checkpoints.stays(self._trainer.state.global_step):
            return True
        overdue = time.monotonic() - self._saved_at >= to_seconds(self._spec.recovery.save_every)
        # The last step is saved too, so that a kill during what follows the training loses nothing.
        is_due = overdue or self._trainer.control.should_training_stop
        # The spec's setting counts, and not that of a script, whose author asked for recovery by calling us.
        return self._spec.trainer.save_strategy != "no" and self._context.peers.any(is_due)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        if step == self._saved_step:
            return
        self._before_saving()
        in_background = self._in_background and not (self._is_stopping or trainer.control.should_training_stop)
        with self._context.busy("saving"), self.saver.checkpoint(step, in_background=in_background):
            save(*args, **kwargs)
            self._point_at_best(self._checkpoints.staging_dir / f"checkpoint-{step}")
        self._saved_step, self._saved_at = step, time.monotonic()

    def _point_at_best(self, unfinished: Path) -> None:
        """If this checkpoint is the best, record its final path in the trainer's state, not its staging path."""
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self._checkpoints.dir / unfinished.name)
            if self._trainer.args.should_save:
                state.save_to_json(str(unfinished / TRAINER_STATE_NAME))

    def _first_guess_of_save_seconds(self) -> float:
        earlier = [attempt.progress() for attempt in self._context.run.attempts()]
        if timed := [one["stop_seconds"] for one in earlier if one.get("saved_step") and "stop_seconds" in one]:
            return timed[-1]
        weights = (weight for weight in self._trainer.model.parameters() if weight.requires_grad)
        size = _CHECKPOINT_BYTES_PER_PARAMETER * sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
        # A mere guess must leave a job most of its time.
        return min(size / _ASSUMED_BYTES_PER_SECOND, (self._spec.placement.minutes or 0) * 60 / 8)

    def _expect_save_to_take(self, seconds: float) -> None:
        self._context.expect_stop_to_take(seconds + self._validation_seconds())
