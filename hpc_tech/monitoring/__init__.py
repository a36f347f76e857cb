"""Sample a run's use of its hardware while it runs, and summarize it afterwards."""
