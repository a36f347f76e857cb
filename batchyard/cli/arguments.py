"""Arguments that several commands take."""

import argparse
from typing import Any

_RUN_HELP = "a name, an id, a unique prefix, a sweep's id or a job id"
_SHARED: dict[str, tuple[str, dict[str, Any]]] = {
    "root": ("--root", {"metavar": "DIR", "help": "where the runs are (default: $BATCHYARD_ROOT, else ./outputs)"}),
    "run": ("run", {"metavar": "RUN", "help": _RUN_HELP}),
    "any_run": ("run", {"metavar": "RUN", "nargs": "?", "help": _RUN_HELP}),
    "runs": ("runs", {"metavar": "RUN", "nargs": "+", "help": _RUN_HELP}),
    "any_runs": ("runs", {"metavar": "RUN", "nargs": "*", "help": f"{_RUN_HELP} (default: all runs)"}),
    "overrides": ("overrides", {"metavar": "KEY=VALUE", "nargs": "*", "help": "overrides, as for a run"}),
    "json": ("--json", {"action": "store_true", "help": "print JSON alone"}),
}


def add_shared(parser: argparse.ArgumentParser, *names: str) -> None:
    for flag, settings in (_SHARED[name] for name in names):
        parser.add_argument(flag, **settings)


def overrides_of(options: argparse.Namespace) -> list[str]:
    """Return a command's overrides, with its `--root` as one of them."""
    return options.overrides + ([f"root={options.root}"] if options.root else [])
