"""Write a run's model as a folder that loads with Transformers alone, with its card."""

import argparse
import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from batchyard.cli.arguments import add_shared
from batchyard.console.messages import print_or_refuse
from batchyard.export.subject import Subject
from batchyard.launch.control.removal import weight_folders
from batchyard.launch.control.select import select_runs
from batchyard.models import locate
from batchyard.models.checks import check_installed
from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, Refused, RunError
from batchyard.spec.model import split_step
from batchyard.spec.storage import load_spec

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="RUN", help="a run that left a model, or RUN@STEP")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--precision", choices=_BYTES, help="of the weights (default: the one that it was trained in)")
    add_shared(parser, "root")


def run(options: argparse.Namespace) -> int:
    if options.folder.startswith("cluster="):
        fix = "Bring the run here with `fetch`, or export it on the site."
        raise Refused(Problem(options.folder, None, "export works on this machine's runs", fix))
    name, step = split_step(options.name)
    subject, folder = Subject.of(_one_run(Root.locate(options.root), name), step), Path(options.folder).resolve()
    precision = options.precision or subject.precision
    try:
        print_or_refuse(_check(subject, folder, precision))
        from batchyard.export.card import card_of
        from batchyard.export.weights import write_model

        with files.new_folder(folder) as new:
            tokenizer = write_model(subject, new, precision)
            files.write_text(new / "README.md", card_of(subject, folder.name, precision, tokenizer))
    except (OSError, RunError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Refused(Problem("", None, f"{subject.name} could not be exported to {folder}: {reason}")) from None
    print(f"Wrote {options.folder} in {precision}. Read its card, README.md, before you publish it.")
    return 0


def _one_run(root: Root, name: str) -> Run:
    """Find the run to export. A sweep is accepted if only one of its runs has a model."""
    runs = select_runs(root, name)
    with contextlib.suppress(Refused):
        runs = [run for run in runs if load_spec(run.spec_file).leaves_model and weight_folders(run)] or runs
    if len(runs) > 1:
        reason = f"holds {len(runs)} runs to choose from, such as {runs[-1].id}"
        raise Refused(Problem(name, None, reason, "Name one; `report` sets them side by side."))
    return runs[0]


def _check(subject: Subject, folder: Path, precision: str) -> Iterator[Problem]:
    yield from check_installed("train", "torch", "transformers", "peft")
    if subject.source.quantization:
        yield from check_installed("qlora", "bitsandbytes")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        yield Problem("", None, f"{folder} is there already", "Name a new or empty folder.")
    elif folder == Path.cwd():
        yield Problem("", None, "The folder would be replaced while you are in it", "Name a new one, such as ./model.")
    if not (weights := subject.source.weights_folder) or subject.source.saved_quantization:
        return
    size: float = sum(path.stat().st_size for path in locate.weight_files(weights) if path.exists())
    size *= _BYTES[precision] / _BYTES[subject.stored_precision]
    smaller = ", or add --precision bf16" * (precision == "fp32")
    free = shutil.disk_usage(next(path for path in folder.parents if path.is_dir())).free
    for available, kind, fix in (
        (free, "disk", "Choose another folder"),
        (psutil.virtual_memory().available, "memory", "Run this on a compute node"),
    ):
        if size > available:
            reason = f"The model takes {size / 2**30:,.1f} GiB, and {available / 2**30:,.1f} GiB of {kind} are free"
            yield Problem("", None, reason, f"{fix}{smaller}.")
