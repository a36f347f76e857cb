# @package _global_
action:
  name: serving
  run: batchyard.evaluation.serving.action:serve
  settings:
    serving: batchyard.evaluation.serving.settings:ServingSpec
  checks: [batchyard.evaluation.serving.checks:check]
  locate: batchyard.evaluation.serving.checks:locate
  reads: [model]
  uses: [serving]
  leaves: []
  extras: [serving]
  table:
    columns:
      output_tokens_per_second: output tokens/s
      ttft_ms_p50: first token ms
      ttft_ms_p99: first token p99
      itl_ms_p50: next token ms
      itl_ms_p99: next token p99
      failed_requests: failed
      failed_requests_in_all: failed in all
    set_up: [model.name, model.precision, serving.engine]
    plots:
      - {y: output_tokens_per_second, title: Output speed}
      - {y: output_tokens_per_second, x: concurrency, log_x: true, title: Output speed by concurrency}
      - {y: ttft_ms_p50, x: concurrency, log_x: true, title: Time to the first token}
# The server starts its own process for each GPU.
resources:
  ranks_per_node: 1
