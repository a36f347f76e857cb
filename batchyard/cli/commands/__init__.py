"""`batchyard COMMAND`. Each module here is one: its docstring, `add_arguments(parser)` and `run(options)`."""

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
    return str(_module(name).__doc__).partition("\n")[0].removesuffix(".")


def run_command(arguments: list[str]) -> int:
    name = arguments[0]
    if name not in COMMANDS:
        raise Refused(
            Problem("", None, f"No such command: {name}", nearest(name, COMMANDS) + " Settings are KEY=VALUE.")
        )
    command = _module(name)
    epilog = "Add cluster=NAME for the runs at a site that you have staged to." if name in _ABOUT_RUNS else None
    parser = argparse.ArgumentParser(prog=f"batchyard {name}", description=command.__doc__, epilog=epilog)
    command.add_arguments(parser)
    # root=DIR is how it was typed at submission.
    words = [f"--{word}" if word.startswith("root=") else word for word in arguments[1:]]
    if name in _ABOUT_RUNS and any(word.startswith("cluster") and "=" in word for word in words):
        from batchyard.cli.remote import run_at_site

        if (status := run_at_site(name, parser, words)) is not None:
            return status
    return command.run(parser.parse_intermixed_args(words))
