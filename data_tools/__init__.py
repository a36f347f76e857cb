"""Readers, prompt rendering, tokenizing and batching."""
