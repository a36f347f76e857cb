"""The user's own code: find what a run will execute, keep it with the job, and run that and nothing else."""
