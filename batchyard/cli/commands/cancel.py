"""Stop runs, and keep them from being requeued."""

import argparse

from batchyard.cli.arguments import add_shared
from batchyard.cli.commands.status import format_statuses
from batchyard.launch.control.cancel import cancel
from batchyard.launch.control.select import select_several
from batchyard.runs.folder import Root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "runs", "json")


def run(options: argparse.Namespace) -> int:
    stopped = cancel(select_several(Root.locate(options.root), options.runs))
    if stopped or options.json:
        print(format_statuses(stopped, options.json))
    else:
        print(f"Nothing to cancel: {' and '.join(options.runs)} {'have' if options.runs[1:] else 'has'} already ended.")
    return 0
