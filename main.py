"""The same as the installed `batchyard` command."""

# Hydra's tab completion serves only scripts that mention "@hydra.main".
from batchyard.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
