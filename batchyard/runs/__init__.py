"""The files of a run's folder, and the `Context` that an action receives."""
