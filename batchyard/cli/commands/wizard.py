"""Set up a benchmark by answering questions, and get the command that does the same without them."""

import argparse

from batchyard.cli.arguments import add_shared, overrides_of
from batchyard.spec.errors import Problem, Refused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "overrides")


def run(options: argparse.Namespace) -> int:
    from batchyard.cli.wizard.guide import guide

    try:
        return guide(overrides_of(options))
    except EOFError:
        print()
        reason = "The answers ended before the questions did, and nothing was started"
        raise Refused(Problem("", None, reason)) from None
