"""The trainer of a run, which records and validates its steps and writes its checkpoints in the background."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from batchyard.data_tools.batching import steps_for_tokens
from batchyard.hpc_tech import devices
from batchyard.models.loading import keep_published_settings
from batchyard.runs import files
from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.spec.spec import PlannedSpec
from batchyard.training import resharding
from batchyard.training.cooldown import steps_before_data
from batchyard.training.recording import Recorder
from batchyard.training.recovery import Recovery
from batchyard.training.trainer import StepLoader, StepTrainer
from batchyard.training.validation import Validator


class RunTrainer(StepTrainer):
    """A `StepTrainer` that records, validates and saves. Start it with `recovery.train`, not with `train`."""

    validator_class = Validator

    def __init__(self, spec: PlannedSpec, context: Context, checkpoints: Checkpoints, **options: Any) -> None:
        super().__init__(spec, context, **options)
        self.recorder, self.validator = Recorder(self), self.validator_class(self)
        self.recovery = Recovery(
            self,
            spec,
            checkpoints,
            before_saving=self.recorder.write,
            validation_seconds=lambda: self.validator.seconds,
            in_background=True,
        )
        self.saver = self.recovery.saver
        self._recorded_step = 0
        self._weight_decays: list[float] = []

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        # An optimizer that DeepSpeed's JSON names is only a placeholder yet, and will have one group.
        groups = getattr(optimizer, "param_groups", ())
        self._weight_decays = [group["weight_decay"] for group in groups if group["params"]]
        return optimizer

    def set_initial_training_values(self, args: Any, loader: StepLoader) -> Any:
        if tokens := self.spec.trainer.max_tokens:
            args.max_steps = steps_for_tokens(loader.dataset, loader.global_batch_size, loader.seed, tokens)
        return super().set_initial_training_values(args, loader)

    def _init_training_state(self, max_steps: int, steps_in_epoch: int, *args: Any) -> tuple[int, int]:
        """Load the state, and return the position in the data: the epochs done, and the steps done of the next."""
        super()._init_training_state(max_steps, steps_in_epoch, *args)
        # Trainer would keep the checkpoint's intervals for logging, validating and saving.
        self.state.compute_steps(self.args, max_steps)
        return divmod(self.state.global_step - steps_before_data(self.spec), steps_in_epoch)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Finish setting up, once the checkpoint is loaded and ZeRO has partitioned the weights."""
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._recorded_step = self.state.global_step
        if self.is_deepspeed_enabled:
            resharding.repair_optimizer(self.model_wrapped, self._weight_decays)
            self._route_deepspeeds_writes()
            if self.spec.deepspeed.stage == 0 and self.state.global_step == 0 and (self.args.bf16 or self.args.fp16):
                # Without ZeRO, DeepSpeed sets its optimizer up by a step on zero gradients, which Adam would count.
                self.model_wrapped.optimizer.optimizer.state.clear()
                self.model_wrapped.optimizer.refresh_fp32_params()
        if self.spec.first_step and self.state.global_step == self.spec.first_step:
            # A cooldown begins at the learning rate that the checkpoint had reached. Its own checkpoints keep this.
            self.lr_scheduler.base_lrs = list(self.lr_scheduler.get_last_lr())
            # The schedule's count lags by the steps that fp16's loss scaling skipped, which would delay the decay.
            self.lr_scheduler.last_epoch = self.spec.first_step
        self.before_steps()
        devices.forget_peak_memory(self.args.device)
        return prepared

    def before_steps(self) -> None:
        """Validate the untrained model. This runs before each attempt's first step, with the model on its devices."""
        if self.eval_dataset and self.state.global_step == self.spec.first_step:
            self.validator.record_baseline()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self.recorder.start_step()
        return super().get_batch_samples(*args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, model: Any, *args: Any, learning_rate: float | None = None
    ) -> None:
        """Record the step, and validate if due. Saving is left to `recovery`.

        Trainer calls this after each step, and again at the end of an epoch.
        """
        step, total, control = self.state.global_step, self.state.max_steps, self.control
        if step == self._recorded_step:
            control.should_evaluate = False
            return
        self._recorded_step = step
        row = self.recorder.end_step(
            step, loss=tr_loss.clone(), grad_norm=grad_norm, learning_rate=learning_rate, epoch=self.state.epoch
        )
        row |= self.step_figures
        tr_loss.zero_()

        epoch_ended = step == total or float(self.state.epoch).is_integer()
        is_due = epoch_ended and self.args.eval_strategy == "epoch" and self.state.epoch >= self.args.eval_delay
        if self.eval_dataset and (control.should_evaluate or is_due):
            row |= self.validator.validate()
        control.should_evaluate = False
        if step == total or (control.should_log and self.recorder.is_cheap_to_write()):
            self.recorder.write()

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
        # Take the generation config now, since a validation may swap in its own while a thread saves.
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
        """Have the saver write DeepSpeed's files, unless the user's config names a checkpoint writer."""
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
        """Save no random state, since every step is seeded anew."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Load no random state, since every step is seeded anew."""
