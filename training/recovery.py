"""The trainer's dealings with the run folder: saving, stopping and going on."""

import contextlib
import functools
import time
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from batchyard.hpc_tech import devices
from batchyard.models.loading import keep_published_settings
from batchyard.runs import files
from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import Interrupted
from batchyard.spec.spec import PlannedSpec
from batchyard.training import resharding
from batchyard.training.recording import Recorder
from batchyard.training.saving import Saver
from batchyard.training.trainer import StepTrainer
from batchyard.training.validation import Validator

# A slow shared file system, assumed until a save has been timed.
_ASSUMED_BYTES_PER_SECOND = 300e6
_CHECKPOINT_BYTES_PER_PARAMETER = 16


class RecoveringTrainer(StepTrainer):
    def __init__(self, spec: PlannedSpec, context: Context, checkpoints: Checkpoints, **options: Any) -> None:
        super().__init__(spec, context, **options)
        self.saver = Saver(checkpoints, spec.placement, self._expect_save_to_take)
        self.recorder, self.validator = Recorder(self), Validator(self)
        self._recorded_step = 0
        self._saved_at = time.monotonic()
        self._weight_decays: list[float] = []

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        except Exception:
            # The checkpoint that is being written is from before the failure, and worth having.
            with self.context.busy("saving"), contextlib.suppress(Exception):
                self.saver.wait()
            raise

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        # An optimizer that DeepSpeed's JSON names is only a placeholder yet, and will have one group.
        groups = getattr(optimizer, "param_groups", ())
        self._weight_decays = [group["weight_decay"] for group in groups if group["params"]]
        return optimizer

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Runs once the checkpoint is loaded and ZeRO has taken the weights, before the first step."""
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._recorded_step = self.state.global_step
        if self.is_deepspeed_enabled:
            resharding.repair_optimizer(self.model_wrapped, self._weight_decays)
            self._route_deepspeeds_writes()
            if self.spec.deepspeed.stage == 0 and self.state.global_step == 0 and (self.args.bf16 or self.args.fp16):
                # Without ZeRO, DeepSpeed sets its optimizer up by a step on zero gradients, which Adam would count.
                self.model_wrapped.optimizer.optimizer.state.clear()
                self.model_wrapped.optimizer.refresh_fp32_params()
        if self.eval_dataset and self.state.global_step == 0:
            self.validator.record_baseline()
        self._expect_save_to_take(self._first_guess_of_save_seconds())
        self.context.stop_if_asked()
        devices.forget_peak_memory(self.args.device)
        self.recorder.start_step()
        return prepared

    def _first_guess_of_save_seconds(self) -> float:
        earlier = [attempt.progress() for attempt in self.context.run.attempts()]
        if timed := [
            progress["stop_seconds"]
            for progress in earlier
            if progress.get("saved_step") and "stop_seconds" in progress
        ]:
            return timed[-1]
        weights = (weight for weight in self.model.parameters() if weight.requires_grad)
        size = _CHECKPOINT_BYTES_PER_PARAMETER * sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
        # A mere guess must leave a job most of its time.
        return min(size / _ASSUMED_BYTES_PER_SECOND, (self.spec.placement.minutes or 0) * 60 / 8)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last step, Trainer would take one more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, model: Any, *args: Any, learning_rate: float | None = None
    ) -> None:
        """Trainer calls this after each step, and again at the end of an epoch."""
        step, total, control = self.state.global_step, self.state.max_steps, self.control
        if step == self._recorded_step:
            control.should_save = control.should_evaluate = False
            return
        self._recorded_step = step
        self.saver.raise_if_failed()
        row = self.recorder.end_step(
            step, loss=tr_loss.clone(), grad_norm=grad_norm, learning_rate=learning_rate, epoch=self.state.epoch
        )
        tr_loss.zero_()

        epoch_ended = step == total or float(self.state.epoch).is_integer()
        if self.eval_dataset and (control.should_evaluate or (epoch_ended and self.args.eval_strategy == "epoch")):
            row |= self.validator.validate()
        stop = self.context.should_stop()
        save = stop or control.should_save or self.spec.trainer.keeps(step) or self._is_time_to_save(epoch_ended)
        control.should_save = control.should_evaluate = False
        if save or step == total or (control.should_log and self.recorder.is_cheap_to_write()):
            self.recorder.write()
        self.context.step_done(step, total)
        if save:
            with self.context.busy("saving"), self.saver.checkpoint(step, in_background=not stop and step < total):
                self._save_checkpoint(model, trial=None)
            self._saved_at = time.monotonic()
        if stop:
            raise Interrupted
        self.recorder.start_step()

    def _is_time_to_save(self, epoch_ended: bool) -> bool:
        strategy = self.spec.trainer.save_strategy
        overdue = time.monotonic() - self._saved_at >= to_seconds(self.spec.recovery.save_every)
        # The last step too, so that a kill during the closing validation loses nothing.
        scheduled = self.state.global_step == self.state.max_steps or (epoch_ended and strategy == "epoch")
        return strategy != "no" and self.context.peers.any(scheduled or overdue)

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        if self.spec.deepspeed.stage == 3:
            super().save_model(output_dir, _internal_call)
        else:
            # Under DeepSpeed, Trainer would have every rank copy the whole model to the host, frozen weights and all.
            self._save(output_dir)

    def _save(self, output_dir: str, state_dict: dict[str, Any] | None = None) -> None:
        if not self.args.should_save:
            return
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        # Taken now, since a validation may swap in its own while a thread saves.
        save_model, generation_config = super()._save, self.model.generation_config
        keep_published_settings(generation_config)

        def save(state: dict[str, Any]) -> None:
            if self.is_deepspeed_enabled and self.spec.peft.method == "none":
                # ZeRO's weights are views of one buffer, and Transformers would clone them all on the GPU.
                state = {name: tensor.cpu() for name, tensor in state.items()}
            save_model(output_dir, state)
            # PEFT leaves it out, and with it the end token that an adapter was taught.
            generation_config.save_pretrained(output_dir)
            files.follow_umask(Path(output_dir))

        if state_dict is None:
            frozen = (weight for weight in self.model.parameters() if not weight.requires_grad)
            self.saver.write(save, self.model.state_dict(), unchanging=frozen)
        else:
            # What ZeRO-3 gathers is a copy already.
            self.saver.write(functools.partial(save, state_dict))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.is_deepspeed_enabled:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            for part, name in ((self.optimizer, OPTIMIZER_NAME), (self.lr_scheduler, SCHEDULER_NAME)):
                self.saver.write(torch.save, part.state_dict(), Path(output_dir, name))

    def _route_deepspeeds_writes(self) -> None:
        """Hand its files to the saver, unless the user's config names a checkpoint writer."""
        engine = self.model_wrapped.checkpoint_engine
        if type(engine).__name__ == "TorchCheckpointEngine":
            save = engine.save
            engine.save = lambda state_dict, path: self.saver.write(save, state_dict, path)

    def _load_from_checkpoint(self, folder: str) -> None:
        if hasattr(self.model, "get_base_model"):
            # Trainer would have every rank read the adapter onto the first GPU.
            self.model.load_adapter(folder, self.model.active_adapter, is_trainable=True, torch_device="cpu")
        else:
            super()._load_from_checkpoint(folder)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every step is seeded anew, so there is none to save."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """See `_save_rng_state`."""

    def _expect_save_to_take(self, seconds: float) -> None:
        self.context.expect_stop_to_take(seconds + self.validator.seconds)
