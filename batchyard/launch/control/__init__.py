"""Act on runs from outside: submit, follow, ask after, cancel and clean up."""
