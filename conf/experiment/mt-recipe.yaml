# @package _global_
# From a base model to a tested translator: pretrain, fine-tune, generate, prefer, and test each stage against the base.
# As it stands it runs on the shipped samples. See docs/recipe.md for your own data.

# The test set. It reaches only the tests, since the other runs name their own data.
data:
  path: sample:en-hr-test

pipeline:
  pretrain:
    experiment: wiki-pretrain
    data: {path: "sample:hr-text", max_length: 128}
    trainer: {global_batch_size: 4}
  tune:
    experiment: mt-train
    model: {name: "from:pretrain"}
    data: {path: "sample:en-hr", validation: 0.2}
    trainer: {learning_rate: 2e-4}
  # Translates the pairs that tune held out, so that its mistakes are those that it makes on new text.
  generate:
    action: generation
    model: {name: "from:tune"}
    data: {path: "from:tune"}
    generation: {do_sample: true, num_return_sequences: 2, temperature: 0.7}
    metrics: [chrf]
  prefer:
    action: preference
    model: {name: "from:tune"}
    data:
      path: "from:generate"
      # The margin is in points of chrF. Another metric needs its own.
      preferences: {with_reference: true, min_margin: 1}
    preference: {method: cpo}
    trainer: {global_batch_size: 8, learning_rate: 2e-5}
  test-pretrain: {experiment: mt-eval, model: {name: "from:pretrain"}, baseline: {name: origin}}
  test-tune: {experiment: mt-eval, model: {name: "from:tune"}, baseline: {name: origin}}
  test-prefer: {experiment: mt-eval, model: {name: "from:prefer"}, baseline: {name: origin}}
