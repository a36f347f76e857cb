"""Export a run's model as a folder that Transformers loads without batchyard, with a model card."""
