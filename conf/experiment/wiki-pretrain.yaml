# @package _global_
# Go on pretraining on running text, one document a line.
defaults:
  - override /action: training
  - override /data: sample-hr-text

trainer:
  global_batch_size: 8
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  weight_decay: 0.1
