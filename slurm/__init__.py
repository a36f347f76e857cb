"""The scheduler: submitting through submitit, job states, and control."""
