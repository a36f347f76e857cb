"""A run's model as a folder that stands alone, with its card."""
