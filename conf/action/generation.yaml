# @package _global_
action:
  name: generation
  run: batchyard.evaluation.generation.action:generate
  checks: [batchyard.evaluation.generation.checks:check]
  reads: [model, data, prompt]
  uses: [generation, metrics, peft.method]
  leaves: [data]
  data_file: generations.jsonl
  timing:
    keys: [data, prompt, generation, metrics, peft.method, rehearse, fingerprints.data]
  table:
    set_up: [model.name, model.precision, data.path, generation.num_return_sequences, generation.num_beams,
             generation.do_sample, generation.temperature]
inherit: [data, prompt]
data:
  optional_target: true
metrics: []
