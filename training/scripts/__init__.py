"""`batchyard.train`, which gives the trainer in a user's script a run's logging, checkpoints and recovery."""
