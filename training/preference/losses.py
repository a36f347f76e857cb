"""Have TRL's trainers compute the loss of a micro-batch from its tokens' log-probabilities.

Such a trainer holds a placeholder for a model and runs no step, so that steps, micro-batches and checkpoints are
those of any training run. Only its public methods are used.
"""

import abc
import contextlib
import tempfile
import warnings
from types import SimpleNamespace
from typing import Any, NamedTuple

import datasets
import huggingface_hub.constants
import tokenizers
import torch
import transformers
import trl

from batchyard.training.preference.settings import PreferenceSpec

# TRL's name for each metric that is recorded, and ours. Each is a mean over pairs.
FIGURES = {
    "rewards/accuracies": "reward_accuracy",
    "rewards/margins": "reward_margin",
    "rewards/chosen": "reward_chosen",
    "rewards/rejected": "reward_rejected",
    "logps/chosen": "logp_chosen",
    "logps/rejected": "logp_rejected",
}


class Replies(NamedTuple):
    """The log-probabilities of the replies' tokens, with one zero-padded row for each reply.

    The chosen replies come first, then the rejected ones in the same order.
    """

    log_probs: torch.Tensor
    mask: torch.Tensor


class Loss(abc.ABC):
    @abc.abstractmethod
    def __call__(
        self, replies: Replies, reference: torch.Tensor | None, token_weight: float
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """Return the mean loss of these pairs, and TRL's metrics for them.

        The chosen replies' own loss is a mean over tokens and not pairs. `token_weight` scales it, so that
        micro-batches add up to what the whole step would give in one.
        """


class Dpo(Loss):
    def __init__(self, settings: PreferenceSpec, device: torch.device) -> None:
        self._trainer = _without_model(trl.DPOTrainer, trl.DPOConfig, settings, device, ref_model=_placeholder())
        self._trainer.precompute_ref_logps = True
        self._weights = list(zip(self._trainer.loss_types, self._trainer.loss_weights, strict=True))

    def reference_of(self, replies: Replies) -> torch.Tensor:
        """Return a row for each pair, with the log-probabilities of the chosen and the rejected reply."""
        return torch.stack(self._trainer.compute_ref_log_probs(*self._model_and_inputs(replies)), 1)

    def __call__(
        self, replies: Replies, reference: torch.Tensor | None, token_weight: float
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        assert reference is not None
        trainer, (model, inputs) = self._trainer, self._model_and_inputs(replies)
        trainer.loss_weights = [weight * (token_weight if name == "sft" else 1) for name, weight in self._weights]
        inputs |= {"ref_chosen_logps": reference[:, 0], "ref_rejected_logps": reference[:, 1]}
        loss, figures = trainer.compute_loss(model, inputs), dict[str, Any]()
        # `log` adds TRL's metrics to the dictionary that it is given.
        trainer.log(figures)
        trainer.state.log_history.clear()
        return loss, {name.removeprefix("eval_"): value for name, value in figures.items()}

    @staticmethod
    def _model_and_inputs(replies: Replies) -> tuple[Any, dict[str, torch.Tensor]]:
        """Present the replies as if each followed a prompt of one token, and a model had just scored them."""
        mask, unused = torch.nn.functional.pad(replies.mask.long(), (1, 0)), torch.zeros_like(replies.log_probs)
        output = SimpleNamespace(log_probs=replies.log_probs, entropy=unused, mean_logits=unused, is_top1=unused.bool())
        return lambda **_: output, {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}


class Cpo(Loss):
    def __init__(self, settings: PreferenceSpec, device: torch.device) -> None:
        with warnings.catch_warnings(action="ignore"):
            from trl.experimental.cpo import CPOConfig, CPOTrainer

        self._trainer = _without_model(CPOTrainer, CPOConfig, settings, device)
        self._trainer.concatenated_forward = self._forward
        self._alpha = self._trainer.cpo_alpha

    def __call__(
        self, replies: Replies, reference: torch.Tensor | None, token_weight: float
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        self._trainer.cpo_alpha = self._alpha * token_weight
        return self._trainer.get_batch_loss_metrics(None, replies)

    def _forward(self, model: None, replies: Replies) -> tuple[torch.Tensor, ...]:
        """Return what TRL's forward pass would: each side's log-probabilities and logits, and the chosen NLL."""
        sums, counts = replies.log_probs.sum(1), replies.mask.sum(1)
        by_reply = sums / counts if self._trainer.loss_type in ("ipo", "simpo") else sums
        unused = torch.zeros(())
        return *by_reply.chunk(2), unused, unused, -sums.chunk(2)[0].sum() / counts.chunk(2)[0].sum()


def loss_of(settings: PreferenceSpec, device: torch.device) -> Loss:
    """Build the loss that the settings name.

    Call it on all ranks together, and before the run's `TrainingArguments` are made: each such object resets
    Accelerate.
    """
    # Each of TRL's trainers would report its use to the Hub.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.disable_progress_bars()
    return (Dpo if settings.method == "dpo" else Cpo)(settings, device)


def _placeholder() -> Any:
    sizes = {"vocab_size": 4, "hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def _without_model(kind: Any, config: Any, settings: PreferenceSpec, device: torch.device, **more: Any) -> Any:
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    plain = {"bf16": False, "activation_checkpointing": False, "remove_unused_columns": False, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(folder, use_cpu=device.type == "cpu", report_to="none", **plain, **settings.for_trl())
        # TRL refuses a lone rank that sees several GPUs.
        arguments._n_gpu = min(arguments._n_gpu, 1)
        trainer = kind(
            _placeholder(),
            args=arguments,
            train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "a", "rejected": "a"}]),
            processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="a"),
            **more,
        )
    # TRL's own accelerator would gather from all ranks, and hang where their pairs differ.
    no_gather = dict.fromkeys(("gather", "gather_for_metrics"), lambda values: values)
    trainer.accelerator = SimpleNamespace(device=torch.device("cpu"), autocast=contextlib.nullcontext, **no_gather)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
