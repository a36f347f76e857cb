# @package _global_
action:
  name: preference
  run: batchyard.training.preference.action:prefer
  settings:
    preference: batchyard.training.preference.settings:PreferenceSpec
  checks: [batchyard.training.preference.checks:check, batchyard.training.checks:check]
  disk: batchyard.training.memory_checks:disk_bytes
  reads: [model, data, prompt, deepspeed]
  uses: [trainer, peft, prepare.ahead, prepare.account, prepare.partition, prepare.qos, prepare.cpus, prepare.time]
  leaves: [model, data]
  extras: [preference]
  table:
    title: Preference tuning
    columns: {eval_reward_accuracy: validation reward accuracy, eval_reward_margin: validation reward margin}
    set_up: [model.name, model.precision, preference.method, preference.loss_type, preference.beta, deepspeed, peft,
             data.max_length, trainer.global_batch_size, trainer.optim]
    plots:
      - {x: step, y: reward_accuracy, title: Share of pairs ranked rightly}
      - {x: step, y: reward_margin, title: Reward margin}
      - {x: step, y: eval_reward_margin, title: Validation reward margin}
      - {x: step, y: logp_chosen, title: Log-probability of the chosen reply}
      - {x: step, y: logp_rejected, title: Log-probability of the rejected reply}
inherit: [data, prompt]
data:
  path: sample:en-hr-preferences
  preferences: {}
trainer:
  learning_rate: 5e-6
