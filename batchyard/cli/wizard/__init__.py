"""The `wizard` command: ask questions, and build an ordinary command line from the answers."""
