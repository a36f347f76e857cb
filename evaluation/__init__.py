"""Evaluation of translation quality."""
