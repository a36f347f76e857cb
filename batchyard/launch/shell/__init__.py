"""The `command` action: a shell line on every rank."""
