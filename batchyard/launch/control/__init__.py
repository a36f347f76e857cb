"""Act on runs from outside their jobs: submit, follow, show, cancel, clean and remove them."""
