"""Show the state of runs: the step, the loss, and the time left or the expected start."""

import argparse
import json
import resource
import sys
import time
from collections.abc import Sequence
from typing import get_args

from batchyard.cli.arguments import add_shared
from batchyard.console.tables import terminal_width
from batchyard.launch.control.select import select_several
from batchyard.launch.control.status_table import status_text
from batchyard.launch.status import State, Status, statuses
from batchyard.runs.folder import Root
from batchyard.spec.memo import remembering

# MareNostrum 5 kills a process on a login node after this much CPU time, and no site is known to allow less.
_LOGIN_CPU_SECONDS = 300
_FIRST_PAUSE_SECONDS, _USUAL_PAUSE_SECONDS = 2, 30
_CLEAR_SCREEN = "\033[H\033[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "any_runs", "json")
    parser.add_argument("--watch", action="store_true", help="keep the table up to date until all have ended")
    parser.add_argument(
        "--state",
        action="extend",
        type=_states,
        help=f"only runs in these states, with commas between: {', '.join(get_args(State))}",
    )


def _states(text: str) -> list[str]:
    if unknown := set(found := text.lower().split(",")).difference(get_args(State)):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(get_args(State))}")
    return found


def run(options: argparse.Namespace) -> int:
    root, shown, pause = Root.locate(options.root), None, float(_FIRST_PAUSE_SECONDS)
    while True:
        began = time.process_time()
        with remembering():
            found = sorted(statuses(select_several(root, options.runs)), key=lambda status: status.submitted)
        if (text := _text(found, root, options)) != shown:
            print(_CLEAR_SCREEN * (options.watch and sys.stdout.isatty() and not options.json) + text, flush=True)
        if not (options.watch and any(status.is_active for status in found)):
            return 0
        time.sleep(max(pause, affordable_pause(time.process_time() - began, time.process_time())))
        shown, pause = text, min(1.5 * pause, _USUAL_PAUSE_SECONDS)


def affordable_pause(cost: float, used: float) -> float:
    """Return the pause after a refresh that took `cost` CPU seconds, once the process has `used` so many.

    At this pace, the CPU time that is left would last a day. The pauses grow as it shrinks, so it never runs out.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_CPU)
    limit = _LOGIN_CPU_SECONDS if limit == resource.RLIM_INFINITY else min(limit, _LOGIN_CPU_SECONDS)
    return cost * 24 * 3600 / max(0.9 * limit - used, 1e-3)


def _text(found: Sequence[Status], root: Root, options: argparse.Namespace) -> str:
    chosen = [status for status in found if not options.state or status.state in options.state]
    if chosen or options.json:
        return format_statuses(chosen, options.json)
    if found:
        return f"No run is {' or '.join(options.state)}."
    return f"There are no runs in {root.dir}" + ("." if root.dir.exists() else ": it does not exist.")


def format_statuses(found: Sequence[Status], as_json: bool) -> str:
    return json.dumps([status.as_json() for status in found]) if as_json else status_text(found, terminal_width())
