# Any Slurm cluster. Its limits are not known here, so `sbatch --test-only` has the only word.
name: slurm
