"""`batchyard COMMAND`. Each module here is a command, with its help as the docstring, `add_arguments` and `run`."""

import argparse
import importlib
import pkgutil
from types import ModuleType

from batchyard.spec.errors import Problem, Refused, nearest

COMMANDS = sorted(module.name for module in pkgutil.iter_modules(__path__))
# With cluster=NAME, these act on the runs at that site.
_ABOUT_RUNS = ("status", "logs", "cancel", "resume", "report", "compare", "clean", "usage", "rename", "remove")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def summary(name: str) -> str:
    """Return the first line of a command's help."""
    return str(_module(name).__doc__).partition("\n")[0].removesuffix(".")


def run_command(arguments: list[str]) -> int:
    name = arguments[0]
    if name not in COMMANDS:
        fix = f"{nearest(name, COMMANDS)} Overrides are written KEY=VALUE."
        raise Refused(Problem("", None, f"No such command: {name}", fix))
    command = _module(name)
    epilog = "Add cluster=NAME for the runs at a site that you have staged to." if name in _ABOUT_RUNS else None
    parser = argparse.ArgumentParser(prog=f"batchyard {name}", description=command.__doc__, epilog=epilog)
    command.add_arguments(parser)
    # Also take root=DIR, which is how it was typed at submission.
    rest = [f"--{argument}" if argument.startswith("root=") else argument for argument in arguments[1:]]
    if name in _ABOUT_RUNS and any(argument.startswith("cluster") and "=" in argument for argument in rest):
        from batchyard.cli.remote import run_at_site

        if (status := run_at_site(name, parser, rest)) is not None:
            return status
    return command.run(parser.parse_intermixed_args(rest))
