# @package _global_
action:
  name: prepare
  run: batchyard.training.prepare:prepare
  settings:
    prepare: batchyard.training.prepare_settings:PrepareSpec
  checks: [batchyard.training.prepare:check]
  reads: [model, data, prompt]
  uses: [prepare.merge, prepare.quantize]
  leaves: [copy]
resources:
  gpus_per_node: 0
