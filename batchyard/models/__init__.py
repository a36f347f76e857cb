"""Find, size, check and load models. The modules that planning uses import no torch."""
