"""Turn configs into checked runs and the jobs that will run them. Nothing here submits a job or imports torch."""
