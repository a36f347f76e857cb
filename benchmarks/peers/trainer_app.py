"""Transformers' trainer under Hydra, set up as carefully as its own options allow, for the peer's side of faults.py."""

# cloudpickle does not carry the names that only annotations use.
from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    import pacing
    import submitit
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    from batchyard.hpc_tech.devices import rendezvous

    job = submitit.JobEnvironment()
    rank, ranks = job.global_rank, job.num_tasks
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(job.local_rank))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(config.port))
    pacing.before_connecting(rank)
    if config.stage or ranks > 1:
        # Only so that the store listens on loopback alone.
        torch.distributed.init_process_group("gloo", store=rendezvous(rank, ranks), rank=rank, world_size=ranks)
    zero = None
    if config.stage:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        auto = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        )
        zero = {"zero_optimization": {"stage": config.stage, "stage3_gather_16bit_weights_on_model_save": True}, **auto}
    elif ranks == 1:
        del os.environ["LOCAL_RANK"]

    class Paced(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
            if "loss" in logs:
                if rank == 0:
                    with Path(config.out, "losses").open("a") as file:
                        file.write(f"{state.global_step} {logs['loss']}\n")
                pacing.after_step(state.global_step, rank)

    arguments = transformers.TrainingArguments(
        config.out,
        use_cpu=True,
        deepspeed=zero,
        per_device_train_batch_size=4 // ranks,
        max_steps=pacing.TOTAL_STEPS,
        save_steps=pacing.SAVE_STEPS,
        logging_steps=1,
        learning_rate=3e-3,
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model)
    tokens = torch.randint(2, 512, (64, 24), generator=torch.Generator().manual_seed(0))
    examples = [{"input_ids": row, "labels": row} for row in tokens]
    pacing.hold_in_save(rank)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[Paced()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(config.out))
    Path(config.out, "done").touch()


if __name__ == "__main__":
    main()
