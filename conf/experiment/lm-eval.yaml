# @package _global_
# Run tasks of lm-evaluation-harness, named as lm_eval.tasks=[A,B], on a model or a run.
defaults:
  - override /action: lm-eval
