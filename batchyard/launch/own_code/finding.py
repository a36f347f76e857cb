"""Find which of the user's code a run will execute, whatever its action."""

import dataclasses
import os
from pathlib import Path

from batchyard.launch.own_code.code import Code, Project, digest_of, read_once, real_path
from batchyard.launch.own_code.python_search import Start, module_like
from batchyard.launch.own_code.search import code_of_line, code_of_starts
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.functions import code_folder
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec


def with_code(spec: PlannedSpec) -> PlannedSpec:
    """Return the spec with the fingerprint of the user's code, if it runs any."""
    if fingerprint := code_of(spec).fingerprint:
        return spec.model_copy(update={"fingerprints": spec.fingerprints | {"code": fingerprint}})
    return spec


def code_of(spec: PlannedSpec) -> Code:
    """Return the user's code that a run executes, as it was when this command first read it."""
    action = spec.action
    if line := action.is_shipped and spec.shell_line:
        return _of_line(line, tuple((spec.cluster.env | spec.env).items()), _project(spec, Path.cwd()))
    for checkout, endings in filter(None, (section.source_tree() for section in spec.own_sections)):
        return _of_checkout(checkout, tuple(endings.items()))
    functions = [*(() if action.is_shipped else [action.run]), *filter(code_folder, spec.own_metrics)]
    if action.code and functions:
        modules = tuple(dict.fromkeys(name.partition(":")[0] for name in functions))
        names = module_like(str(value) for _, value in keys.leaves(spec.params | spec.env))
        return _of_modules(modules, names, str(Path.cwd()), _project(spec, Path(action.code)))
    return Code("")


def _project(spec: PlannedSpec, folder: Path) -> Project:
    return Project(str(folder.resolve()), Root(Path(spec.root)), tuple(spec.cluster.secrets))


@remembered
def _of_line(line: str, variables: tuple[tuple[str, str], ...], project: Project) -> Code:
    return code_of_line(line, dict(variables), project)


@remembered
def _of_modules(modules: tuple[str, ...], names: frozenset[str], cwd: str, project: Project) -> Code:
    """Return the code of these Python modules.

    The job's snapshot serves as the copy, but has only the project's own modules and follows no links. The rest is read
    in place.
    """
    starts = [Start(None, module, cwd, ((project.folder, False),), False) for module in modules]
    code = code_of_starts(starts, names, project)
    sources = (path for path in code.digests if path.endswith(".py"))
    inside = {path for path in sources if real_path(path) == path and path.startswith(f"{project.folder}/")}
    return dataclasses.replace(code, in_place=code.in_place | (code.digests.keys() - inside), copies={})


@remembered
def _of_checkout(checkout: str, counted: tuple[tuple[str, tuple[str, ...]], ...]) -> Code:
    """Return the code of a source checkout. It is too large to copy for each job, so all of it is read in place."""
    digests: dict[str, str] = {}
    for top, endings in counted:
        for folder, folders, names in os.walk(f"{checkout}/{top}"):
            folders[:] = [name for name in folders if not name.startswith(".") and name != "build"]
            paths = (f"{folder}/{name}" for name in names if name.endswith(endings))
            digests |= {path: digest_of(content) for path in paths if (content := read_once(path)) is not None}
    return Code(checkout, digests, in_place=set(digests))
