"""`doctor --gpu`: run the GPU paths on this machine, with random models, and report what they do."""
