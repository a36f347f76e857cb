name: training
run: batchyard.training.action:train
checks: [batchyard.training.checks:check]
disk: batchyard.training.memory_checks:disk_bytes
reads: [model, data, prompt, deepspeed]
# generation and metrics count too, once trainer.eval_translations is set.
uses: [trainer, peft, prepare.ahead, prepare.account, prepare.partition, prepare.qos, prepare.cpus, prepare.time]
leaves: [model, data]
timing:
  keys: [peft, deepspeed, data.task, trainer.global_batch_size, trainer.per_device_train_batch_size,
         trainer.micro_batch_tokens, trainer.optim, trainer.activation_checkpointing, trainer.torch_compile,
         trainer.eval_translations]
  scale: batchyard.training.timing:scale
table:
  name: training
  set_up: [model.name, model.random_weights, model.precision, deepspeed, peft, data.max_length,
           trainer.global_batch_size, trainer.per_device_train_batch_size, trainer.optim,
           trainer.activation_checkpointing]
