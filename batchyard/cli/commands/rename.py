"""Give a run, a sweep or a pipeline another name. Its id stays."""

import argparse

from batchyard.cli.arguments import add_shared
from batchyard.console.messages import as_text, counted
from batchyard.launch.control.select import latest_sweep_of, refuse_bad_name, select_runs
from batchyard.runs.folder import Root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "run")
    parser.add_argument("name", metavar="NAME", help="the new name")


def run(options: argparse.Namespace) -> int:
    root, name = Root.locate(options.root), options.name.strip()
    refuse_bad_name(name)
    runs = select_runs(root, options.run)
    sweep_id = latest_sweep_of(runs)
    if sweep_id and len(runs) > 1 and any(one.is_in_pipeline() for one in runs):
        root.rename_sweep(sweep_id, name)
        print(as_text(f"The pipeline is now called {name}. Its runs keep their names."))
        return 0
    for one in runs:
        one.rename(name)
    print(as_text(f"Named {runs[0].id if len(runs) == 1 else counted(len(runs), 'run')} {name}."))
    return 0
