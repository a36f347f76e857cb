# @package _global_
action:
  name: primus
  run: batchyard.training.primus.action:train
  settings:
    primus: batchyard.training.primus.settings:PrimusSpec
  checks: [batchyard.training.primus.checks:check]
  locate: batchyard.training.primus.config:locate
  uses: [primus]
  leaves: []
  table:
    set_up: [primus.backend, primus.config, primus.image]
# Primus starts its own process for each GPU.
resources:
  ranks_per_node: 1
  gpus_per_node: 8
# Unless its config saves and loads checkpoints, a requeued job would only start again.
recovery:
  max_requeues: 0
