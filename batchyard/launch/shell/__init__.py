"""The `command` action, which runs a user's shell line on every rank."""
