"""Carry the code, packages, model and data of a spec to its site.

With cluster.host it goes through ssh; without, this machine is the site's login node.
"""

import argparse
import contextlib
import json

from batchyard.cli.arguments import add_shared, overrides_of
from batchyard.console.json_output import stdout_to_stderr
from batchyard.console.messages import command_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "overrides", "json")


def run(options: argparse.Namespace) -> int:
    from batchyard.launch.remote.stage import stage

    overrides = overrides_of(options)
    with stdout_to_stderr() if options.json else contextlib.nullcontext():
        staged = stage(overrides)
    if options.json:
        print(json.dumps(staged))
    elif staged:
        print(f"Staged, with {staged['bytes_sent'] / 1e6:,.2f} MB sent. Submit with: {command_line(*overrides)}")
    return 0
