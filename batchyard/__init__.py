"""Train, fine-tune and evaluate language models on a laptop or a Slurm cluster, from one spec."""
