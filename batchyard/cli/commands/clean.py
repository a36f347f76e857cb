"""List old checkpoints, snapshots and caches; with --yes, remove them."""

import argparse
import json

from batchyard.cli.arguments import add_shared
from batchyard.console.messages import command_line, counted, site_overrides, warn
from batchyard.console.tables import print_table
from batchyard.launch.control.cleanup import Cleaner
from batchyard.launch.control.leftover import sizes
from batchyard.launch.control.select import select_several
from batchyard.runs.folder import Root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "any_runs", "json")
    parser.add_argument("--yes", action="store_true", help="remove what is listed")


def run(options: argparse.Namespace) -> int:
    root = Root.locate(options.root)
    cleaner = Cleaner(root, select_several(root, options.runs) if options.runs else None)
    leftovers = cleaner.find()
    if options.yes:
        done = list(cleaner.remove(leftovers))
    else:
        done = [(item, size, []) for item, size in zip(leftovers, sizes(leftovers), strict=True)]
    for item, _, errors in done:
        if errors:
            warn(f"{counted(len(errors), 'file')} in {item.path} could not be removed: {errors[0].strerror}")
    total = f"{sum(size for _, size, _ in done) / 1e6:,.1f} MB in {counted(len(done), 'folder')}"
    if options.json:
        rows = [
            {"path": str(item.path), "bytes": size, "why": item.why, "removed": options.yes and not errors}
            for item, size, errors in done
        ]
        print(json.dumps(rows))
    elif not done:
        print("Nothing to remove.")
    else:
        print_table(
            (cleaner.owner(item).name(), item.path.relative_to(root.dir), f"{size / 1e6:,.1f} MB", item.why)
            for item, size, _ in done
        )
        where = site_overrides() + (["--root", options.root] if options.root else [])
        again = command_line("clean", *options.runs, *where, "--yes")
        print(f"Removed {total}." if options.yes else f"To remove {total}: {again}")
    return int(any(errors for _, _, errors in done))
