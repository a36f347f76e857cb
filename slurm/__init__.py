"""Talk to Slurm: write job scripts with submitit, submit and control jobs, and read their states and limits."""
