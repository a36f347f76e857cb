"""Training and fine-tuning of language models."""
