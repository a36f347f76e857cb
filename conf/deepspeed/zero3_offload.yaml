defaults: [zero3, _self_]

config:
  zero_optimization:
    offload_optimizer: {device: cpu, pin_memory: true}
    offload_param: {device: cpu, pin_memory: true}
