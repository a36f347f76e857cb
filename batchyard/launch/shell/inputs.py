"""Give a shell line the paths of its inputs: its model, its data, and other runs' folders."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools.inputs import NAMED_RUN, data_path, is_hub_id
from batchyard.launch.shell.settings import PATH_VARIABLES, CommandSpec
from batchyard.models.checks import check_model
from batchyard.models.source import ModelSource, model_path
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, RunError
from batchyard.spec.spec import PlannedSpec

_QUOTED_OR_BARE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?:\\.|[^'"\\])+""", re.S)


def check(spec: PlannedSpec) -> Iterator[Problem]:
    reads, line, root = spec.action.reads, CommandSpec.of(spec).line or "", Root(Path(spec.root))
    taken = {"model.name": spec.model.name in spec.awaited, "data": spec.data.names_any(spec.awaited)}
    for key in (key for key, is_taken in taken.items() if is_taken):
        if (section := key.partition(".")[0]) not in reads:
            fix = f'Pass it to the script as "${PATH_VARIABLES[section]}".'
            yield Problem(key, None, "is taken from another run, and the line does not use it", fix)
    if "model" in reads:
        yield from check_model(spec, needs_gpu=False)
    if "data" in reads and not spec.data.path:
        yield Problem("data.path", None, f"is required for ${PATH_VARIABLES['data']}", "Give one file or folder.")
    elif "data" in reads and not taken["data"] and (missing := _missing_data(spec)):
        yield Problem("data.path", spec.data.path, missing, check="data")
    for key, text in {"command.line": line, **{f"env.{name}": value for name, value in spec.env.items()}}.items():
        for found in NAMED_RUN.finditer(text):
            if text.startswith("@", found.end()):
                fix = f"Give it as model.name, and pass the script ${PATH_VARIABLES['model']}."
                yield Problem(key, None, "names a step of a run, which only a model's name can", fix)
            elif (run_id := found[1]) not in spec.awaited and not root.run(run_id).dir.is_dir():
                yield Problem(key, None, f"{root.dir} has no run {run_id}", "Give its root with root=DIR.", "command")


def _missing_data(spec: PlannedSpec) -> str | None:
    path = data_path(spec)
    return None if is_hub_id(path) or Path(path).exists() else f"{path} does not exist"


def variables(spec: PlannedSpec) -> dict[str, str]:
    """Return the variables with the model's and the data's paths, and those of `env` with `run:RUN` filled in."""
    root = Root(Path(spec.root))
    naming = (name for name, value in spec.env.items() if NAMED_RUN.search(value))
    found = {name: NAMED_RUN.sub(lambda run: str(root.run(run[1]).dir), os.environ[name]) for name in naming}
    if "model" in spec.action.reads:
        if (folder := ModelSource(spec).folder) and not folder.is_dir():
            raise RunError(f"{spec.model.name} has left no model in {folder}.")
        found[PATH_VARIABLES["model"]] = model_path(spec)
    if "data" in spec.action.reads:
        if missing := _missing_data(spec):
            raise RunError(f"data.path={spec.data.path}: {missing}.")
        found[PATH_VARIABLES["data"]] = data_path(spec)
    return found


def with_folders(line: str, spec: PlannedSpec) -> str:
    """Replace each `run:RUN` in the line by that run's folder, as one shell word however it is quoted."""
    # The line may be a copy that was kept before `best:` had its winner.
    runs = iter(NAMED_RUN.findall(CommandSpec.of(spec).line or ""))
    root = Root(Path(spec.root))

    def filled_in(piece: re.Match[str]) -> str:
        quote = piece[0][0] if piece[0][0] in "'\"" else ""
        return NAMED_RUN.sub(lambda run: quote + shlex.quote(str(root.run(next(runs, run[1])).dir)) + quote, piece[0])

    return _QUOTED_OR_BARE.sub(filled_in, line) if NAMED_RUN.search(line) else line
