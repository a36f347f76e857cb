"""Write a row to `metrics.jsonl` for each step of a user's trainer, however seldom the trainer logs."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from batchyard.runs import files, rates
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.training.recovery import attached

# The trainer's loss is a mean since it last logged or was resumed, and the rest are sums of one attempt.
_LEFT_OUT = ("loss", "train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")
# One NaN loss may only mean a batch with no token to learn, which does no harm.
_MOST_STEPS_WITHOUT_LOSS = 3


class StepLog(TrainerCallback):
    """Joins a step's loss and time with all that the trainer logs at it."""

    def __init__(self, trainer: Any, context: Context) -> None:
        self._trainer, self._context = trainer, context
        self._loss: Any = 0.0
        self._began = time.perf_counter()
        self._step, self._row = 0, dict[str, float]()
        self._steps_without_loss = 0
        # How long the last validation took.
        self.validation_seconds = 0.0

    def attached(self) -> contextlib.AbstractContextManager[None]:
        methods = {"get_batch_samples": self._begin_step, "training_step": self._add_loss, "evaluate": self._evaluate}
        return attached(self._trainer, self, **methods)

    def _begin_step(self, get_batches: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.write()
        self._loss, self._began = 0.0, time.perf_counter()
        return get_batches(*args, **kwargs)

    def _add_loss(self, train_on_batch: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = train_on_batch(*args, **kwargs)
        self._loss = self._loss + loss.detach().float().mean()
        return loss

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        with self._context.busy("validating"):
            scores = evaluate(*args, **kwargs)
        self.validation_seconds = time.monotonic() - began
        return scores

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._context.world_size > 1:
            torch.distributed.all_reduce(self._loss)
        loss = self._loss.item() / self._context.world_size
        self._steps_without_loss = 0 if math.isfinite(loss) else self._steps_without_loss + 1
        if self._steps_without_loss == _MOST_STEPS_WITHOUT_LOSS:
            raise RunError(
                f"the loss is {loss} for {_MOST_STEPS_WITHOUT_LOSS} steps in a row, up to step {state.global_step}. "
                "Try a lower learning_rate, more warmup_steps, or bf16 in place of fp16."
            )
        step_time_ms = round(1000 * (time.perf_counter() - self._began), 3)
        self._add(state.global_step, {"loss": loss, "step_time_ms": step_time_ms})

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        # A step whose row is written, as the one that an attempt resumes from, gets no second one.
        if self._row or state.global_step == 0:
            self._add(state.global_step, {name: value for name, value in logs.items() if name not in _LEFT_OUT})

    def _add(self, step: int, values: dict[str, Any]) -> None:
        self._step = step
        self._row |= {name: value for name, value in files.as_plain(values).items() if rates.finite(value) is not None}

    def write(self) -> None:
        if self._row:
            self._context.log(self._step, **self._row)
            self._row = {}

    def summary(self) -> dict[str, Any]:
        """Return the latest value of each metric, the kept model's validation, and the speed after the first step."""
        rows, state = files.read_json_lines(self._context.run.metrics_file), self._trainer.state
        latest = {name: value for row in rows for name, value in row.items() if name != "loss" or row is rows[-1]}
        if self._trainer.args.load_best_model_at_end and state.best_model_checkpoint:
            best: dict[str, Any] = next((row for row in rows if row["step"] == state.best_global_step), {})
            latest |= {name: value for name, value in best.items() if name.startswith("eval_")}
            latest["best_step"] = state.best_global_step
        latest.pop("step", None)
        return {"steps": state.global_step, **latest, **rates.rates_of(rows[1:] or rows)}
