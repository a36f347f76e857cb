"""The run folder, and the context that an action is handed."""
