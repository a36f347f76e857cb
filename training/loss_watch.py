"""Report a loss that rises and stays high, and keep the checkpoint from before it."""

import sys
from typing import Any

from transformers import TrainerCallback

from batchyard.runs import files, rates
from batchyard.runs.checkpoints import Checkpoints
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.loss_curve import LossCurve


class LossWatch(TrainerCallback):
    """Watches the logged losses. All ranks log the same ones, so they reach a verdict at the same step."""

    def __init__(self, spec: PlannedSpec, checkpoints: Checkpoints) -> None:
        self._spec, self._checkpoints, self._context = spec, checkpoints, checkpoints.context
        self._curve = LossCurve(0, 0)
        self._said: str | None = None
        self._verdict: tuple[int, bool, bool] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Restore the last attempt's state by replaying the losses in `metrics.jsonl`."""
        self._curve = LossCurve(state.max_steps - self._spec.first_step, state.max_steps)
        if self._context.rank == 0:
            for row in files.JsonLines(self._context.run.metrics_file):
                self._add(row)
        self._curve = self._context.peers.gather(self._curve)[0]
        self._context.on_log = self._on_row
        # The last attempt may have warned about steps that are now run again, where the loss may not rise.
        self._context.withdraw_warning("loss")
        self._publish()

    def _on_row(self, row: dict[str, Any]) -> None:
        self._add(row)
        self._publish()

    def _add(self, row: dict[str, Any]) -> None:
        if (loss := rates.finite(row.get("loss"))) is not None:
            self._curve.add(row["step"], loss)

    def _publish(self) -> None:
        rise, reported = self._curve.rise, self._curve.reported
        # Step N's loss is computed with the weights of checkpoint N - 1, so the last good one is N - 2.
        self._checkpoints.good_until = rise.first_step - 2 if rise else None
        if reported and str(reported) != self._said:
            good_until = None if reported.has_ended else self._checkpoints.good_until
            self._context.warn("loss", str(reported), good_until=good_until)
            # The log gets a line when the verdict changes, and none for each new height.
            verdict = (reported.first_step, reported.has_diverged, reported.has_ended)
            if verdict != self._verdict and self._context.rank == 0:
                print(f"warning: {reported}.", file=sys.stderr)
            self._said, self._verdict = str(reported), verdict

    @property
    def stops_run(self) -> bool:
        rise = self._curve.rise
        return bool(rise and rise.has_diverged and self._spec.recovery.stop_diverged)

    def error(self) -> RunError:
        run = self._context.run
        start = "Start again"
        if (good := run.last_good_step()) is not None:
            start = f"The last good checkpoint is kept: go on from model.name={run.id}@{good}"
        return RunError(
            f"{self._curve.rise}. {start} with a lower learning rate or more warm-up steps. "
            f"To train on all the same: resume {run.id} recovery.stop_diverged=false"
        )
