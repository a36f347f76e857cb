"""Compare runs, or Primus, Megatron and TorchTitan logs, in a table, on a page or as plots."""

import argparse
import dataclasses
import importlib.util
import math
import re
from pathlib import Path

from batchyard.cli.arguments import add_shared
from batchyard.cli.output_files import write_output
from batchyard.cli.reporting import entries_of, print_tables, resample
from batchyard.console.messages import command_line, site_overrides, warn
from batchyard.launch.control.select import in_order_of_submission, select_runs
from batchyard.launch.status import statuses
from batchyard.report.entries import Entry, read_log
from batchyard.report.rows import as_csv, as_json
from batchyard.report.tables import Table, tabulate
from batchyard.report.text import as_markdown
from batchyard.runs.engine_logs import read_steps
from batchyard.runs.folder import Root, Run
from batchyard.runs.names import runs_named
from batchyard.spec.errors import Problem, Refused

_MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_FILES = {
    "csv": "every figure, unrounded",
    "markdown": "the table",
    "latex": "the scores, or else the scaling and cost, as a table for a paper",
    "html": "one page with plots",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="RUN|LOG", nargs="*", help="runs, sweeps, jobs, experiments or logs (default: all runs)"
    )
    add_shared(parser, "root", "json")
    for name, content in _FILES.items():
        parser.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"write {content}")
    parser.add_argument("--plots", metavar="FOLDER", help="write each plot as SVG and PDF")
    parser.add_argument(
        "--mean-over",
        metavar="KEY",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        help="give the mean and deviation of runs that differ only in this key, such as trainer.seed",
    )
    parser.add_argument(
        "--baseline", metavar="RUN", help="the evaluation to test the others against (default: the untrained model's)"
    )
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
    _check_plots(options.plots)
    baseline = _one_run(root, options.baseline) if options.baseline else None
    names = [*options.names, baseline] if options.names and baseline else options.names
    try:
        entries = _read(root, names, options.skip)
    except OSError as error:
        raise Refused(Problem("", None, f"{error.filename} cannot be read: {error.strerror}")) from None
    targets = {name: path for name in _FILES if (path := getattr(options, name))}
    _check_targets(targets, options.names)
    if not entries and (targets or options.plots or not options.json):
        raise Refused(Problem("", None, f"There are no runs in {root.dir}", "If they lie elsewhere, add --root DIR."))
    tables = tabulate(
        entries, options.tokens, skip=options.skip, mean_over=options.mean_over, baseline=baseline, resample=resample
    )
    for name, path in targets.items():
        write_output(path, _as_format(name, tables, tests_anew=bool(baseline)))
    if options.plots:
        _write_plots(Path(options.plots), tables)
    if options.json:
        print(as_json(tables))
    else:
        print_tables(tables, tests_anew=bool(baseline))
    return 0


def _as_format(name: str, tables: list[Table], *, tests_anew: bool) -> str:
    if name == "html":
        from batchyard.report.page import as_html

        return as_html(tables)
    if name == "latex":
        return _as_latex(tables)
    return as_csv(tables) if name == "csv" else as_markdown(tables, tests_anew=tests_anew)


def _as_latex(tables: list[Table]) -> str:
    from batchyard.report import latex, proposal, scores

    grids = [scores.scores_grid(table, tests_anew=True) for table in tables if table.comparison]
    for table in () if grids else tables:
        names = [name for name in table.main_names() if name not in proposal.COSTS]
        own = dataclasses.replace(table.grid(table.title, names), caption=table.labels.notes)
        grids += list(proposal.scaling_grids(table)) or [own]
        grids += filter(None, [proposal.cost_grid(table)] if table.studies or table.tokens else [])
    if signs := latex.needs_other_fonts(text := latex.as_latex(grids)):
        warn(f"pdfLaTeX cannot set {signs[:20]} by itself", "Use XeLaTeX or LuaLaTeX, with a font that has them.")
    return text


def _check_plots(folder: str | None) -> None:
    if folder and site_overrides():
        fix = f"Bring the runs here with `{command_line('fetch', *site_overrides())}`, and report on them here."
        raise Refused(Problem("--plots", folder, "plots are not drawn at a site", fix))
    if folder and not importlib.util.find_spec("matplotlib"):
        fix = "Install batchyard with its extra, as in: pip install '.[plots]'"
        raise Refused(Problem("--plots", folder, "this Python lacks matplotlib", fix))


def _write_plots(folder: Path, tables: list[Table]) -> None:
    from batchyard.report.plot_files import as_files

    found, lacking = as_files(tables)
    if not found:
        raise Refused(Problem("--plots", folder, "these runs have nothing to plot"))
    for name, content in found.items():
        write_output(folder / name, content)
    if lacking:
        warn("The plots' font lacks some characters", "Name a font that has them as font.family in a matplotlibrc.")


def _one_run(root: Root, name: str) -> str:
    """Return the id of the baseline. A name may also cover the training that the evaluation followed."""
    found = select_runs(root, name)
    found = [run for run in found if run.predictions_file.is_file()] or found
    if len(found) > 1:
        raise Refused(Problem("--baseline", name, f"holds {len(found)} runs", "Name one evaluation."))
    return found[0].id


def _read(root: Root, names: list[str], skip: int | None) -> list[Entry]:
    logs = []
    runs = [] if names else in_order_of_submission(root)
    for name in dict.fromkeys(names):
        if Run(path := Path(name).absolute()).spec_file.exists():
            runs.append(Run(path.resolve()))
        elif path.exists() and not path.is_dir():
            logs.append(read_log(Path(name), skip))
        elif runs_named(root, name):
            runs += select_runs(root, name)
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
