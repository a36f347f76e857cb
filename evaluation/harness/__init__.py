"""The `lm-eval` action: run EleutherAI's lm-evaluation-harness on any model or run."""
