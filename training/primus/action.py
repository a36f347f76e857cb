"""Run Primus on every node, and record the steps that it prints."""

import math
import signal
import time
from pathlib import Path
from typing import Any

from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.runs.engine_logs import read_line
from batchyard.runs.rates import rates_of
from batchyard.spec import keys
from batchyard.spec.errors import Interrupted, RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.primus import config, figures, launcher
from batchyard.training.primus.settings import PrimusSpec

_POLL_SECONDS = 0.5


def train(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    settings = config.settings_of(spec)
    steps = _Steps(spec, settings, context)
    context.stop_if_asked()
    context.begin("starting Primus")
    with launcher.started(spec, context) as primus:
        while (status := primus.status()) is None:
            steps.wait()
        if status:
            steps.record()
            raise primus.failure()
    if context.rank != 0:
        return {}
    # Megatron prints its steps on the last node, which may end later.
    while len(context.attempt.reports()) < context.world_size - 1:
        steps.wait()
    steps.record()

    rows = files.read_json_lines(context.run.metrics_file)
    if not (timed := [row for row in rows if not row.get("warm_up")]):
        raise RunError(
            f"Primus ended without printing a step after the first {steps.skipped}. "
            "Its stderr_sink_level must let them through (DEBUG for Megatron), and its logging interval reach them."
        )
    loss = {"loss": rows[-1]["loss"]} if "loss" in rows[-1] else {}
    batch = {"tokens_per_step": steps.tokens_per_step} if steps.tokens_per_step else {}
    return {"steps": rows[-1]["step"], **loss, **batch, **figures.with_mfu(rates_of(timed), spec)}


class _Steps:
    """Follows the logs of the first and the last node, and writes their steps to `metrics.jsonl`. Only rank 0 reads."""

    def __init__(self, spec: PlannedSpec, settings: keys.Tree, context: Context) -> None:
        self.context, self.gpus = context, spec.placement.nodes * spec.placement.gpus_per_node
        self.total = config.total_steps(PrimusSpec.of(spec), settings) or 0
        self.skipped = figures.skipped_steps(PrimusSpec.of(spec), settings)
        self.tokens_per_step = figures.tokens_per_step(PrimusSpec.of(spec), settings, self.gpus)
        ranks = (0, context.world_size - 1) if context.rank == 0 else ()
        self._read_up_to = {context.attempt.rank_log(rank): 0 for rank in ranks}
        self._began_after: int | None = None
        self._last = 0

    def wait(self) -> None:
        """Sleep briefly and record any new steps. Raises `Interrupted` if the run must stop."""
        time.sleep(_POLL_SECONDS)
        self.record()
        # Ignore the time limit's warning, SIGUSR2: Primus cannot be asked to save, so it may as well use the last
        # minutes.
        if self.context.should_stop() and self.context.stop_signal != signal.SIGUSR2:
            raise Interrupted

    def record(self) -> None:
        for log in self._read_up_to:
            for row in filter(None, map(read_line, self._new_lines(log))):
                self._add(int(row.pop("step")), row)

    def _new_lines(self, log: Path) -> list[str]:
        """Return the complete lines that have been added to a log since the last call."""
        try:
            with log.open("rb") as file:
                file.seek(self._read_up_to[log])
                whole, end, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._read_up_to[log] += len(whole + end)
        return whole.decode(errors="replace").splitlines()

    def _add(self, step: int, row: dict[str, float]) -> None:
        if step <= self._last:
            return
        if self._began_after is None:
            # This is above 0 if Primus has resumed from a checkpoint of its own.
            self._began_after = step - 1 if self.context.run.metrics_file.exists() else 0
            self.context.resume_from(self._began_after)
        if not math.isfinite(row.get("loss", 0)):
            raise RunError(f"the loss is {row['loss']} at step {step}, so its speed would not be that of training.")
        self._last, finite = step, {name: value for name, value in row.items() if math.isfinite(value)}
        warm_up = step <= self._began_after + self.skipped
        self.context.log(step, **figures.with_throughput(finite, self.tokens_per_step, self.gpus), warm_up=warm_up)
        self.context.step_done(step, max(step, self.total))
        if step >= self.total:
            self.context.begin("finishing")
