"""Finding, sizing and loading models. Only `loading` imports torch."""
