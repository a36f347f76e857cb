defaults: [zero2, _self_]

config:
  zero_optimization:
    offload_optimizer: {device: cpu, pin_memory: true}
