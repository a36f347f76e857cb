"""The `lm-eval` action: EleutherAI's lm-evaluation-harness on any model or run."""
