# @package _global_
# mt-recipe for an 8B model on Leonardo. Name your own data, as docs/recipe.md shows.
# The rates and batches follow ALMA and ALMA-R. The time limits are allowances, and were not measured.
defaults:
  - mt-recipe
  - override /model: qwen3-8b
  - override /cluster: leonardo

resources: {nodes: 1, gpus_per_node: 1, time: 1h}
pipeline:
  pretrain:
    deepspeed: zero3
    resources: {nodes: 8, gpus_per_node: 4, time: 12h}
    data: {max_length: 512, validation: 0.001}
    trainer: {max_tokens: 1e9, global_batch_size: 256, learning_rate: 2e-5, warmup_steps: 0.01}
  tune:
    deepspeed: zero3
    resources: {nodes: 2, gpus_per_node: 4, time: 4h}
    data: {max_length: 512, validation: 0.1}
    trainer:
      {num_train_epochs: 1, global_batch_size: 256, learning_rate: 2e-5, lr_scheduler_type: inverse_sqrt, warmup_steps: 0.01}
  generate:
    resources: {gpus_per_node: 4, time: 4h}
    generation: {num_return_sequences: 4}
  prefer:
    peft: lora
    resources: {gpus_per_node: 4, time: 4h}
    data: {max_length: 512}
    trainer: {global_batch_size: 64, learning_rate: 1e-4}
