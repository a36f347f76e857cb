name: evaluation
run: batchyard.evaluation.action:evaluate
settings:
  baseline: batchyard.evaluation.baseline_settings:BaselineSpec
checks: [batchyard.evaluation.checks:check]
reads: [model, data, prompt]
uses: [generation, metrics, peft.method]
leaves: [scores]
timing:
  keys: [data, prompt, generation, metrics, baseline, peft.method, rehearse, fingerprints.data]
table:
  set_up: [model.name, model.precision, data.path, data.source, generation.num_beams]
