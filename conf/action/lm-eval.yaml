# @package _global_
action:
  name: lm-eval
  run: batchyard.evaluation.harness.action:evaluate
  settings:
    lm_eval: batchyard.evaluation.harness.settings:LmEvalSpec
  checks: [batchyard.evaluation.harness.checks:check]
  locate: batchyard.evaluation.harness.checks:locate
  reads: [model]
  uses: [lm_eval]
  leaves: []
resources:
  ranks_per_node: 1
