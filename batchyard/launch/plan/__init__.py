"""From configs to checked runs and the jobs that will hold them. Nothing here writes a file or imports torch."""
