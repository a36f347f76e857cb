"""Turn a command line's overrides into one config for each point of a sweep."""
