"""Bring runs home from a site: their results, logs and models, without checkpoints."""

import argparse
import json
import sys
from pathlib import Path

from batchyard.cli.arguments import add_shared
from batchyard.console.tables import print_table
from batchyard.runs.folder import RUN_ID, Root
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.metrics import CAVEATS, METRICS, is_function


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "run", "json")
    parser.add_argument("overrides", metavar="cluster=NAME", nargs="+", help="the site")
    parser.add_argument(
        "--best",
        metavar="METRIC",
        help="only the run with the best chrf, eval_loss, ..., and the runs that its model came from",
    )
    parser.add_argument("--root", metavar="DIR", help="where the runs are on the site (default: as last used)")
    parser.add_argument("--to", metavar="DIR", help="the root here (default: $BATCHYARD_ROOT, else ./outputs)")
    parser.add_argument("--no-model", action="store_true", help="leave the models there")


def run(options: argparse.Namespace) -> int:
    from batchyard.cli.remote import require_link
    from batchyard.launch.control.headlines import caveats
    from batchyard.launch.control.ranking import best_of
    from batchyard.launch.remote import fetch
    from batchyard.spec.storage import load_spec

    if options.best and options.best not in METRICS and not is_function(options.best):
        raise Refused(Problem("--best", options.best, "ranks no runs", nearest(options.best, METRICS)))
    link, here = require_link(options.overrides), Root.locate(options.to)
    site, where = link.open(), ["--root", options.root] if options.root else []

    def bring(name: str, *, with_model: bool = True) -> list[dict[str, str]]:
        rows = link.ask(site, ["status", name, *where])
        for row in rows:
            print(f"Fetching {row['id']}", file=sys.stderr)
            run = here.run(row["id"])
            fetch.bring(site, Path(row["dir"]), run, with_model=with_model and not options.no_model, staged=link.staged)
        return rows

    if options.best:
        best = best_of(link.ask(site, ["report", options.run, *where]), options.best)
        counts = "".join(f", {CAVEATS[name]}: {count}" for name, count in caveats(best).items())
        print(f"The best {options.best} is {best[options.best]:.4g}, of {best['id']}{counts}.", file=sys.stderr)
        rows, spec = bring(best["id"]), load_spec(here.run(best["id"]).spec_file)
        # The model card and the search for seen test sentences need the earlier runs' records, but not their weights.
        while RUN_ID.fullmatch(name := spec.model.run_name) and name not in (row["id"] for row in rows):
            if site.missing([Path(rows[0]["dir"]).with_name(name)]):
                break
            rows += bring(name, with_model=spec.action.scores and spec.model.name == name)
            spec = load_spec(here.run(name).spec_file)
    else:
        rows = bring(options.run)
    rows = [row | {"dir": str(here.run(row["id"]).dir)} for row in rows]
    if options.json:
        print(json.dumps(rows))
    else:
        table = [(row["name"], row["id"], row["state"], row["dir"]) for row in rows]
        print_table(table, ("NAME", "ID", "STATE", "NOW IN"))
    return 0
