"""Translate a file's lines on this machine, and print a line for each."""

import argparse
import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from batchyard.cli.arguments import add_shared, overrides_of
from batchyard.console.json_output import stdout_to_stderr
from batchyard.console.messages import print_or_refuse
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.runs.names import runs_named
from batchyard.spec.errors import Problem, Refused, RunError, has_error
from batchyard.spec.quoting import quoted

if TYPE_CHECKING:
    from batchyard.spec.spec import PlannedSpec

# Lines are sorted by length within this many batches, and printed when those are done.
_BATCHES_AT_ONCE = 16
_NOT_FOR_IT = re.compile(
    r"(action|experiment|pipeline|cluster|then|metrics|baseline|dry_run|model\.name|generation\.num_return_sequences"
    r"|data\.(path|sources?|target|columns|both_directions))[.=]|(data|model)="
)
# What would break a line in two, or drive the terminal.
_CONTROLS = re.compile(r"\s*[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]+\s*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a folder, a run, or RUN@STEP")
    parser.add_argument("file", metavar="FILE", help="a sentence on each line; - for standard input")
    add_shared(parser, "root", "overrides")


def run(options: argparse.Namespace) -> int:
    overrides, out = overrides_of(options), sys.stdout
    if item := next((item for item in overrides if _NOT_FOR_IT.match(item.lstrip("+~"))), None):
        reason = "translate gives one line for each line of FILE, from MODEL and on this machine"
        raise Refused(Problem(item, None, reason, "For more, submit action=generation."))
    model = options.model
    if not Path(model).is_dir() and runs_named(Root.locate(options.root), model.partition("@")[0]):
        model = f"run:{model}"
    with tempfile.TemporaryDirectory() as folder:
        lines = _read(options.file, overrides, Path(folder))
        # The checks then see the lines as they are, whatever the file is called.
        rows = [{"source": line} for line in lines if line] or [{"source": "."}]
        files.write_text(data := Path(folder, "lines.jsonl"), files.as_json_lines(rows))
        with stdout_to_stderr():
            spec = _checked_spec([f"model.name={quoted(model)}", f"data.path={quoted(str(data))}", *overrides])
    try:
        for line in _translated(lines, spec):
            print(_CONTROLS.sub(" ", line), file=out, flush=True)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _read(name: str, overrides: list[str], scratch: Path) -> list[str]:
    from batchyard.data_tools.readers import Reading, text
    from batchyard.spec.data import DataSpec

    encoding = next((item.partition("=")[2] for item in reversed(overrides) if item.startswith("data.encoding=")), None)
    try:
        data, path = DataSpec(encoding=encoding), Path(name).expanduser()
    except ValueError:
        raise Refused(Problem("data.encoding", encoding, "is not an encoding")) from None
    try:
        if name == "-" or not path.is_file():
            # The reader goes through a file twice.
            stream = contextlib.nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb")
            with stream as pipe, (path := scratch / "input").open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        return [line.strip() for line in text.lines(path, Reading(data.all_sources[0], data, ""))]
    except OSError as error:
        raise Refused(Problem(name, None, f"cannot be read: {error.strerror}")) from None
    except RunError as error:
        raise Refused(Problem("", None, str(error))) from None


def _checked_spec(overrides: list[str]) -> "PlannedSpec":
    """Plan and check the spec as a generation run's dry run, which leaves nothing in the root."""
    from batchyard.evaluation.generation.checks import check
    from batchyard.launch.plan.checks import not_overruled
    from batchyard.launch.plan.planner import Planner

    # The lines have been decoded.
    overrides = [item for item in overrides if not item.startswith("data.encoding=")]
    plan = Planner().plan(["action=generation", "dry_run=true", *overrides])
    if has_error(plan.problems):
        raise Refused(*plan.problems)
    if len(plan.runs) + len(plan.repeats) > 1:
        raise Refused(Problem("", None, "translate takes one value for each key", "Sweep with action=generation."))
    spec = plan.runs[0].spec
    spec = spec.model_copy(update={"cluster": spec.cluster.model_copy(update={"internet": True})})
    print_or_refuse(one for one in not_overruled(check(spec), spec.skip_checks) if one.level in ("error", "warning"))
    if spec.data.task == "translation":
        print(f"Translating from {spec.data.source_lang} to {spec.data.target_lang}.", file=sys.stderr)
    return spec


def _translated(lines: list[str], spec: "PlannedSpec") -> Iterator[str]:
    from batchyard.data_tools.examples import Example
    from batchyard.evaluation.system import System, warn_of_cut_short
    from batchyard.evaluation.translator import Translation, in_batches
    from batchyard.hpc_tech.devices import device_for_one
    from batchyard.models.source import ModelSource

    system, cut_short = System(ModelSource(spec).open(), device_for_one(spec)), list[Translation]()
    for part in in_batches(enumerate(lines), _BATCHES_AT_ONCE * spec.generation.batch_size):
        longest_first = sorted((entry for entry in part if entry[1]), key=lambda entry: -len(entry[1]))
        turns = {number: (("user", line), ("assistant", "")) for number, line in part if spec.data.task == "chat"}
        examples = {number: Example(line, "", messages=turns.get(number, ())) for number, line in longest_first}
        found = {number: outputs[0] for number, outputs in system.outputs(examples)}
        cut_short += (one for one in found.values() if one.cut_short)
        yield from (found[number].text if line else "" for number, line in part)
    with contextlib.redirect_stdout(sys.stderr):
        warn_of_cut_short(cut_short, spec)
