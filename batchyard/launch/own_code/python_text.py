"""Read from Python source which other code it may run, without running any of it."""

import ast
import re
import warnings
from dataclasses import dataclass, field

from batchyard.spec.memo import remembered

_IMPORTS_BY_NAME = re.compile(rb"import_module|__import__|run_module|iter_modules|walk_packages")
_STARTS_PROCESSES = re.compile(rb"subprocess|os\.(system|popen|exec)")
_AFTER_M = re.compile(rb"""[ '"]-m(?: +|['"],\s*['"])([\w.]+)""")
_JOINING = ("join", "joinpath", "with_name")


@dataclass
class Mentions:
    # Imported dotted names, each with its level: the number of dots in front of it.
    imports: list[tuple[int, str]] = field(default_factory=list)
    # String literals, any of which may name a module, a script or a shell command.
    strings: list[str] = field(default_factory=list)
    # Paths that it builds, seemingly from `__file__`.
    beside: list[str] = field(default_factory=list)
    # What it adds to `sys.path`, each with whether that seems to start from `__file__`.
    search_path: list[tuple[str, bool]] = field(default_factory=list)
    # The modules that it starts with `python -m`.
    runs: list[str] = field(default_factory=list)
    imports_by_name: bool = False


@remembered
def mentions_in(source: bytes) -> Mentions | None:
    """Return the code that this source may import or run, or None if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    found, knows_place = Mentions(imports_by_name=bool(_IMPORTS_BY_NAME.search(source))), b"__file__" in source
    found.runs = [name.decode() for name in _AFTER_M.findall(source)] if _STARTS_PROCESSES.search(source) else []
    # `ast.walk` visits a node before its children, so the node can mark them as handled.
    done: set[ast.AST] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                found.imports += [(0, alias.name) for alias in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                found.imports += [(level, f"{module or ''}.{alias.name}".lstrip(".")) for alias in names]
            case ast.Expr(value=ast.Constant() as docstring):
                done.add(docstring)
            case ast.Call(func=ast.Name(id="print")) | ast.Raise():
                done.update(inner for text in ast.iter_child_nodes(node) for inner in _parts_of_text(text))
            case ast.Call(
                func=ast.Attribute(value=ast.Attribute(value=ast.Name(id="sys"), attr="path")), args=[*_, last]
            ):
                is_beside = knows_place and not re.search(r"cwd|^['\"]", ast.unparse(last))
                found.search_path.append(("/".join(str(part.value) for part in _strings_in(last)), is_beside))
            case ast.Constant(value=str(text)) if node not in done:
                found.strings.append(text)
            case _ if node not in done and (parts := _joined_parts(node)):
                path = "/".join(str(part.value) for part in parts)
                (found.beside if knows_place and "cwd" not in ast.unparse(node) else found.strings).append(path)
                done.update(ast.walk(node))
    return found


def _parts_of_text(node: ast.AST) -> list[ast.AST]:
    return [node, *(node.values if isinstance(node, ast.JoinedStr) else ())]


def _joined_parts(node: ast.AST) -> list[ast.Constant]:
    """Return the strings of `HERE / "a" / "b.py"` or `os.path.join(HERE, "a", "b.py")`."""
    match node:
        case ast.BinOp(op=ast.Div(), right=ast.Constant(value=str())):
            return _strings_in(node)
        case ast.Call(func=ast.Attribute(attr=name), args=[*_, ast.Constant(value=str())]) if name in _JOINING:
            return _strings_in(node)
    return []


def _strings_in(node: ast.AST) -> list[ast.Constant]:
    strings = (inner for inner in ast.walk(node) if isinstance(inner, ast.Constant) and isinstance(inner.value, str))
    return sorted(strings, key=lambda string: (string.lineno, string.col_offset))
