"""COMET and its kin, through Unbabel's package in an environment of its own."""
