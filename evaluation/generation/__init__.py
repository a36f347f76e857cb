"""The `generation` action: write a model's outputs for sources or prompts, with or without references."""
