data: {path: pairs.tsv, validation: 0.1}
peft: lora
trainer: {global_batch_size: 4}
generation: {max_new_tokens: 8}
resources: {gpus_per_node: 0}
pipeline:
  tune:
    experiment: mt-train
    model: {name: tiny}
    peft: {r: 2}
    trainer: {max_steps: 4, lr_scheduler_type: constant, warmup_steps: 0, keep_steps: [4]}
    sweep: {grid: {trainer.learning_rate: [1e-3, 1e-2]}}
  generate:
    action: generation
    model: {name: "best:tune"}
    data: {max_examples: 12}
    metrics: [chrf]
    generation: {do_sample: true, num_return_sequences: 2}
  prefer:
    action: preference
    model: {name: "best:tune"}
    data: {path: "from:generate", preferences: {with_reference: true}}
    trainer: {max_steps: 30, learning_rate: 1e-3}
  test:
    experiment: mt-eval
    model: {name: "best:prefer"}
    data: {path: "sample:en-hr-test", max_examples: 4}
