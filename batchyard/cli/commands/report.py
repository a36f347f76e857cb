"""Compare runs, or Primus, Megatron and TorchTitan logs, in a table or on a page with plots."""

import argparse
import math
import re
from pathlib import Path

from batchyard.cli.arguments import add_shared
from batchyard.cli.output_files import write_output
from batchyard.cli.reporting import entries_of, print_tables
from batchyard.launch.control.select import in_order_of_submission, select_runs
from batchyard.launch.status import statuses
from batchyard.report.entries import Entry, read_log
from batchyard.report.rows import as_csv, as_json
from batchyard.report.tables import tabulate
from batchyard.report.text import as_markdown
from batchyard.runs.engine_logs import read_steps
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, Refused

_MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_FILES = {"csv": "every figure, unrounded", "markdown": "the table", "html": "one page with plots"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="RUN|LOG", nargs="*", help="runs, sweeps, jobs, experiments or logs (default: all runs)"
    )
    add_shared(parser, "root", "json")
    for name, content in _FILES.items():
        parser.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"write {content}")
    parser.add_argument("--skip", metavar="N", type=_steps, help="leave steps 1 to N out of the speeds")
    parser.add_argument(
        "--tokens", metavar="N", type=_tokens, help="project the time and cost of N tokens, such as 15B"
    )


def _steps(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps, such as 0 or 10")
    return int(text)


def _tokens(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:E\+?\d+)?)([KMBGT]?)", text.upper())
    if not match or not 0 < (count := float(match[1]) * _MULTIPLES.get(match[2], 1)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, such as 500M, 15B or 2e12")
    return count


def run(options: argparse.Namespace) -> int:
    root = Root.locate(options.root)
    try:
        entries = _read(root, options.names, options.skip)
    except OSError as error:
        raise Refused(Problem("", None, f"{error.filename} cannot be read: {error.strerror}")) from None
    targets = {name: path for name in _FILES if (path := getattr(options, name))}
    _check_targets(targets, options.names)
    if not entries and (targets or not options.json):
        raise Refused(Problem("", None, f"There are no runs in {root.dir}", "If they lie elsewhere, add --root DIR."))
    tables = tabulate(entries, options.tokens)
    for name, path in targets.items():
        if name == "html":
            from batchyard.report.page import as_html

            write_output(path, as_html(tables, options.skip, options.tokens))
        else:
            write_output(path, as_csv(tables) if name == "csv" else as_markdown(tables))
    if options.json:
        print(as_json(tables))
    else:
        print_tables(tables)
    return 0


def _read(root: Root, names: list[str], skip: int | None) -> list[Entry]:
    logs, runs = [], [] if names else in_order_of_submission(root)
    for name in dict.fromkeys(names):
        if Run(path := Path(name).absolute()).spec_file.exists():
            runs.append(Run(path.resolve()))
        elif path.exists() and not path.is_dir():
            logs.append(read_log(Path(name), skip))
        elif path.is_dir() and not root.matching(name):
            fix = f"Name the log files in it, or give a folder of runs as --root {name}."
            raise Refused(Problem("", None, f"{name} is a folder, and not a run's", fix))
        elif "/" in name or name.endswith((".log", ".out", ".txt")):
            raise Refused(Problem("", None, f"No such file: {name}"))
        else:
            of_experiment = re.compile(rf"{re.escape(name)}-[0-9a-f]{{10}}(-\d+)?")
            found = [run for run in in_order_of_submission(root) if of_experiment.fullmatch(run.id)]
            runs += found if found and name not in root.run_ids() else select_runs(root, name)
    return entries_of(statuses(list(dict.fromkeys(runs))), skip) + logs


def _check_targets(targets: dict[str, Path], names: list[str]) -> None:
    taken = {Path(name).resolve() for name in names}
    for name, path in targets.items():
        # In `report --csv *.log`, the first log is taken for the file to write.
        if path.resolve() in taken or (path.is_file() and (path.suffix in (".log", ".out") or read_steps(path))):
            raise Refused(Problem("", None, f"--{name} would overwrite {path}", "Give it a file of its own."))
        taken.add(path.resolve())
