"""Write each step's row to `metrics.jsonl`, and compute the run's speed from those rows."""

import math
import time
from typing import Any

import torch

from batchyard.hpc_tech import devices
from batchyard.hpc_tech.peaks import peak_tflops
from batchyard.models.work import parameter_counts
from batchyard.runs import files
from batchyard.runs.rates import rates_of, steps_on
from batchyard.spec.errors import RunError
from batchyard.training.trainer import StepTrainer

# Reading a value from a GPU waits for all its queued work, so on a GPU rows are written at most this often.
_GPU_WRITE_SECONDS = 5


class Recorder:
    def __init__(self, trainer: StepTrainer) -> None:
        self._trainer, self._context, self._device = trainer, trainer.context, trainer.args.device
        self._unwritten: list[tuple[int, dict[str, Any], tuple[Any, Any]]] = []
        self._step_began, self._written_at = self._now(), -math.inf
        self._parameters = parameter_counts(trainer.model)

    def _now(self) -> Any:
        """Return the current time, or on a GPU a CUDA event, which marks the time without making the host wait."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def start_step(self) -> None:
        self._step_began = self._now()

    def end_step(self, step: int, **values: Any) -> dict[str, Any]:
        """Queue the step's row and return it. More values can be added to it until it is written."""
        row = values | {"tokens": self._trainer.step_tokens, "tflop": self._trainer.step_operations / 1e12}
        if step == self._trainer.spec.first_step + 1:
            row["time_to_first_step_s"] = devices.seconds_since_start(self._device)
        self._unwritten.append((step, row, (self._step_began, self._now())))
        return row

    def is_cheap_to_write(self) -> bool:
        if self._device.type != "cuda":
            return True
        return self._context.peers.any(time.monotonic() - self._written_at >= _GPU_WRITE_SECONDS)

    def write(self) -> None:
        mine = [(row["loss"].item(), row["tflop"], _milliseconds(*span)) for _, row, span in self._unwritten]
        by_rank, peaks = zip(*self._context.peers.gather((mine, devices.peak_memory(self._device))), strict=True)
        for (step, row, _), shares in zip(self._unwritten, zip(*by_rank, strict=True), strict=True):
            losses, work, times = zip(*shares, strict=True)
            values = {name: float(value) for name, value in row.items() if value is not None}
            values |= {"loss": sum(losses) / len(losses), "tokens": row["tokens"], "tflop": sum(work)}
            values |= {"step_time_ms": round(max(times), 3), "peak_memory_gib": round(max(peaks) / 2**30, 4)}
            self._refuse_divergence(step, values)
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            self._context.log(step, **finite)
            self._tell_trackers(step, finite)
        self._unwritten.clear()
        self._written_at = time.monotonic()

    def _tell_trackers(self, step: int, values: dict[str, float]) -> None:
        """Send a step's values to the trackers.

        `Trainer.log` would add them to a history that every checkpoint stores, and can only log the latest step.
        """
        trainer = self._trainer
        latest, trainer.state.global_step = trainer.state.global_step, step
        trainer.callback_handler.on_log(trainer.args, trainer.state, trainer.control, values)
        trainer.state.global_step = latest

    def _refuse_divergence(self, step: int, values: dict[str, float]) -> None:
        # fp16's loss scaling overflows on purpose now and then, and skips that step.
        for name in ("loss",) if self._trainer.args.fp16 else ("loss", "grad_norm"):
            if not math.isfinite(values.get(name, 0.0)):
                raise RunError(
                    f"the {name} is {values[name]} at step {step}. Try a lower trainer.learning_rate, "
                    "more trainer.warmup_steps, or model.precision=bf16 or fp32."
                )

    def summary(self) -> dict[str, Any]:
        """Return the run's last loss, size and speed. The speed leaves out the first step, validating and saving."""
        rows = files.read_json_lines(self._context.run.metrics_file) if self._context.rank == 0 else []
        if not rows:
            return {}
        ranks, (parameters, trained) = self._context.world_size, self._parameters
        steady = [row for row in steps_on(self._context.run, ranks) if row["step"] > rows[0]["step"]]
        summary = {
            "loss": rows[-1]["loss"],
            "parameters": parameters,
            "trainable_share": trained / parameters,
            "tokens": sum(row["tokens"] for row in rows),
            "time_to_first_step_s": rows[0].get("time_to_first_step_s"),
            **rates_of(steady or rows, ranks),
        }
        peak, arguments = self._trainer.spec.trainer.peak_tflops, self._trainer.args
        if not peak and self._device.type == "cuda" and (arguments.bf16 or arguments.fp16):
            peak = peak_tflops(torch.cuda.get_device_name(self._device))
        return summary | ({"mfu": summary["tflops_per_gpu"] / peak, "peak_tflops": peak} if peak else {})


def _milliseconds(began: Any, ended: Any) -> float:
    if isinstance(began, float):
        return 1000 * (ended - began)
    ended.synchronize()
    return began.elapsed_time(ended)
