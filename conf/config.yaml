# Later entries win. The defaults of single keys are in batchyard/spec/.
defaults:
  - model: smollm2-135m
  - data: sample-en-hr
  - prompt: translate
  - peft: none
  - deepspeed: none
  - cluster: local
  - action: null
  - experiment: null
  - _self_
