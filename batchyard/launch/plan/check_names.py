"""Refuse a name in `skip_checks` that no check has. Any action can add checks, so names are read from the source."""

import ast
import contextlib
import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.hpc_tech.placement import LIMIT_CHECKS
from batchyard.launch.snapshot import snapshot_of
from batchyard.spec.errors import Problem, nearest
from batchyard.spec.functions import import_function
from batchyard.spec.spec import PlannedSpec

_CHECK_ARGUMENT = 4


def check_skipped_names(specs: Sequence[PlannedSpec]) -> Iterator[Problem]:
    if not (skipped := {name for spec in specs for name in spec.skip_checks} - set(LIMIT_CHECKS)):
        return
    contents = snapshot_of(frozenset(spec.action.code for spec in specs), Path(specs[0].root)).contents
    sources = [content for name, content in contents.items() if name.endswith(".py") and b"Problem(" in content]
    for name in {name for spec in specs for name in spec.action.checks if not name.startswith("batchyard.")}:
        # One that cannot be imported is reported as such.
        with contextlib.suppress(Exception):
            sources.append(Path(inspect.getfile(import_function(name))).read_bytes())
    for name in sorted(skipped):
        if not any(name in _names_in(source) for source in sources if name.encode() in source):
            known = {*LIMIT_CHECKS, *(found for source in sources for found in _names_in(source))}
            yield Problem("skip_checks", name, "no check has this name", nearest(name, known))


def _names_in(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
            values = [keyword.value for keyword in call.keywords if keyword.arg == "check"]
            if ast.unparse(call.func).endswith("Problem"):
                # After a starred argument, any later one may be the name.
                is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
                values += call.args[1:] if is_starred else call.args[_CHECK_ARGUMENT : _CHECK_ARGUMENT + 1]
            for node in (node for value in values for node in ast.walk(value)):
                if isinstance(node, ast.Constant) and re.fullmatch(r"\S+", str(node.value or "")):
                    yield str(node.value)
