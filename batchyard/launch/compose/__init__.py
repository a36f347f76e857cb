"""From the words of a command line to one config for each point of a sweep."""
