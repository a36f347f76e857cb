# @package _global_
defaults:
  - training@action
  - override /peft: lora
  - _self_

action:
  name: finetuning
trainer:
  learning_rate: 3e-4
