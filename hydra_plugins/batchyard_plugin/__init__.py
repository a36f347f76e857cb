"""batchyard's launcher and sweeper, for any Hydra app."""
