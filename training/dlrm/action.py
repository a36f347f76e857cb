"""Train DLRM, with checkpoints to resume from, and report records per second and AUROC."""

import math
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics.functional.classification import binary_auroc

from batchyard.hpc_tech import devices
from batchyard.runs import files
from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.runs.rates import rates_of, steps_on
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import Interrupted, RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.dlrm import records
from batchyard.training.dlrm.checks import table_bytes
from batchyard.training.dlrm.model import ShardedDlrm
from batchyard.training.dlrm.schedule import learning_rate_at
from batchyard.training.dlrm.settings import DlrmSpec

# The speed of a slow shared file system, to estimate how long a save takes until one has been timed.
_ASSUMED_BYTES_PER_SECOND = 300e6


def train(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    context.begin("starting")
    device, precision = _connect(spec, context)
    training = _Training(spec, context, device)
    training.run()
    context.begin("validating")
    validation, peak = training.validate(), max(context.peers.gather(devices.peak_memory(device)))
    if context.rank != 0:
        return {}
    rows = list(steps_on(context.run, context.world_size))
    metrics = {"steps": DlrmSpec.of(spec).max_steps, "precision": precision, "loss": rows[-1]["loss"], **validation}
    metrics |= rates_of(rows, context.world_size) | {"peak_memory_gib": peak / 2**30}
    return metrics | (files.read_json(training.baseline_file) or {})


def _connect(spec: PlannedSpec, context: Context) -> tuple[torch.device, str]:
    """Join the ranks, and return this rank's device and the precision that its matrix products really have."""
    tf32 = DlrmSpec.of(spec).precision == "tf32"
    # ROCm ignores torch's switch without this.
    os.environ.setdefault("HIPBLASLT_ALLOW_TF32", str(int(tf32)))
    device = devices.connect(spec, context)
    torch.backends.cuda.matmul.allow_tf32 = tf32
    if not dist.is_initialized():
        # TorchRec needs a process group even for one rank.
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    has_tf32 = device.type == "cuda" and torch.cuda.is_tf32_supported()
    if tf32 and not has_tf32 and context.rank == 0:
        print("This device has no TF32, so this runs in FP32.")
    return device, DlrmSpec.of(spec).precision if has_tf32 else "fp32"


class _Training:
    def __init__(self, spec: PlannedSpec, context: Context, device: torch.device) -> None:
        self.spec, self.dlrm, self.context = spec, DlrmSpec.of(spec), context
        self.training_records, self.validation_records = records.sources(spec)
        self.loader = records.Loader(DlrmSpec.of(spec), context.rank, context.world_size, device)
        self.model = ShardedDlrm(spec, context.peers.gather(device))
        self.checkpoints = Checkpoints(context, keep=2)
        self.baseline_file = context.run_dir / "baseline.json"

    def run(self) -> None:
        context, dlrm = self.context, self.dlrm
        start, saved_at = self._begin(), time.monotonic()
        batches = self.loader.batches(self.training_records, range(start, dlrm.max_steps))
        for first in range(start, dlrm.max_steps, dlrm.logging_steps):
            last = min(first + dlrm.logging_steps, dlrm.max_steps)
            self._take_steps(range(first + 1, last + 1), batches, warming_up=first == start)
            context.step_done(last, dlrm.max_steps)
            # Do not save after the last step: the validation that remains is quicker than a save.
            if last == dlrm.max_steps:
                break
            stop = context.should_stop()
            if stop or context.peers.any(time.monotonic() - saved_at >= to_seconds(self.spec.recovery.save_every)):
                self._save(last)
                saved_at = time.monotonic()
            if stop:
                raise Interrupted

    def _begin(self) -> int:
        """Load the latest checkpoint, or initialize and validate a new model.

        Return the number of steps already done.
        """
        context = self.context
        if context.rank == 0:
            context.attempt.write("sharding", self.model.holders())
        if checkpoint := self.checkpoints.latest_whole():
            self.model.load(checkpoint.dir)
        else:
            self.model.fill_tables()
            baseline = {f"{name}_before": value for name, value in self.validate().items()}
            if context.rank == 0:
                files.write_json(self.baseline_file, baseline)
        context.resume_from(checkpoint.step if checkpoint else 0)
        # Cap the estimate, so that a guess cannot take most of a short job's time.
        longest = (self.spec.placement.minutes or 0) * 60 / 8
        context.expect_stop_to_take(min(table_bytes(self.dlrm) / _ASSUMED_BYTES_PER_SECOND, longest))
        context.stop_if_asked()
        return checkpoint.step if checkpoint else 0

    def _take_steps(self, steps: range, batches: Iterator[Any], *, warming_up: bool) -> None:
        """Train these steps, and log each one's loss. They are timed together, unless they are the warm-up."""
        began, waited, on_device = time.perf_counter(), self.loader.seconds_waited, []
        for step in steps:
            self.model.set_learning_rate(learning_rate_at(step, self.dlrm))
            loss, _, _ = self.model.pipeline.progress(batches)
            on_device.append(loss)
        # Reading the losses waits for the device.
        own = torch.stack(on_device).tolist(), time.perf_counter() - began, self.loader.seconds_waited - waited
        losses, seconds, waits = zip(*self.context.peers.gather(own), strict=True)
        timing = {
            "records": self.dlrm.global_batch_size,
            "step_time_ms": 1000 * max(seconds) / len(steps),
            "data_wait_ms": 1000 * max(waits) / len(steps),
        }
        for step, by_rank in zip(steps, zip(*losses, strict=True), strict=True):
            if not math.isfinite(loss := sum(by_rank) / len(by_rank)):
                raise RunError(f"the loss is {loss} at step {step}. Lower dlrm.learning_rate, or check the data.")
            rate = learning_rate_at(step, self.dlrm)
            self.context.log(step, loss=loss, learning_rate=rate, **({} if warming_up else timing))

    def _save(self, step: int) -> None:
        began = time.monotonic()
        with self.context.busy("saving"):
            self.model.save(self.checkpoints.staging_dir / f"checkpoint-{step}")
            self.checkpoints.commit(step, self.context.peers)
        self.context.expect_stop_to_take(time.monotonic() - began)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the validation loss and AUROC on rank 0, and nothing on the other ranks, which must call it too.

        AUROC is left out unless the records have both labels.
        """
        wanted = self.dlrm.validation_records
        count = math.ceil(wanted / self.dlrm.global_batch_size)
        batches = self.loader.batches(self.validation_records, range(count))
        self.model.module.eval()
        own = torch.stack([torch.stack(self.model.pipeline.progress(batches)[1:]).cpu() for _ in range(count)])
        self.model.module.train()
        parts = self.context.peers.gather(own)
        if self.context.rank != 0:
            return {}
        # Put the records back in order, and drop those that only fill up the last batch.
        logits, labels = torch.cat(parts, dim=2).transpose(0, 1).flatten(1)[:, :wanted].double()
        figures = {"eval_loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()}
        if labels.min() == labels.max():
            print("All validation records have the same label, so they have no AUROC.")
            return figures
        return figures | {"auroc": binary_auroc(logits.sigmoid(), labels.long()).item()}
