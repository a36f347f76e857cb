"""`batchyard.train`: what our own training has, for the trainer in a user's script."""
