"""Find the functions that an action's file names as `module:function`."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchyard.spec.memo import remembered


def _search_current_folder() -> None:
    # Last, so that a user's folder never shadows an installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_function(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(":")
    if not module.startswith("batchyard."):
        _search_current_folder()
    return getattr(importlib.import_module(module), function)


@remembered
def _find(name: str) -> tuple[Path, Path] | None:
    """Return a module's file and the folder that it is imported from, without running any of it."""
    top, *rest = name.partition(":")[0].split(".")
    _search_current_folder()
    try:
        found = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if found is None:
        return None
    if not found.submodule_search_locations:
        return (Path(found.origin), Path(found.origin).parent) if found.origin and not rest else None
    for package in map(Path, found.submodule_search_locations):
        for file in (package.joinpath(*rest).with_suffix(".py"), package.joinpath(*rest, "__init__.py")):
            if file.is_file():
                return file, package.parent
    return None


@remembered
def why_unusable(name: str) -> str | None:
    """Say why a `module:function` cannot be found, or return None.

    Actions import torch, so the source is read and not imported.
    """
    module, _, function = name.partition(":")
    if (found := _find(name)) is None:
        return f"the module {module} is neither installed nor in the current folder"
    if name.startswith("batchyard.") or found[0].suffix != ".py":
        return None
    try:
        nodes = list(ast.walk(ast.parse(found[0].read_bytes())))
    except SyntaxError as error:
        return f"{found[0]}, line {error.lineno}: {error.msg}"
    names = {getattr(node, field, None) for node in nodes for field in ("name", "asname", "id")}
    return None if {function, "*"} & names else f"{found[0]} has no function {function}"


@remembered
def why_not_callable_with(name: str, count: int) -> str | None:
    """Say why a function cannot take `count` arguments, judging by its source, or return None.

    One that is decorated, imported or assigned may take anything.
    """
    found, function = _find(name), name.partition(":")[2]
    body = ast.parse(found[0].read_bytes()).body if found and found[0].suffix == ".py" else []
    defined = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == function]
    if not defined or defined[-1].decorator_list:
        return None
    takes = defined[-1].args
    most = len(takes.posonlyargs) + len(takes.args)
    fits = most - len(takes.defaults) <= count and (takes.vararg or count <= most) and all(takes.kw_defaults)
    return None if fits else f"{function} takes ({ast.unparse(takes)})"


def code_folder(name: str) -> str | None:
    """Return the folder that a user's function is imported from. It is None for batchyard's and for installed code."""
    found = None if name.startswith("batchyard.") else _find(name)
    if found is None or found[1].is_relative_to(sys.base_prefix) or found[1].name in ("site-packages", "dist-packages"):
        return None
    return str(found[1])
