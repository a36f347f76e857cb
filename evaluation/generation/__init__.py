"""The `generation` action: outputs for sources or prompts, with or without references."""
