"""The actions that run a model to score it or to write its outputs, and the metrics that they use."""
