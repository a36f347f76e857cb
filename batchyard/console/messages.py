"""Print errors, warnings and suggested commands."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from batchyard.spec.errors import Problem, Refused, has_error
from batchyard.spec.paths import SITE_VARIABLE

_LABELS = {"error": ("error", 31), "warning": ("warning", 33), "unchecked": ("not checked", 2), "note": ("note", 2)}
_CONTROLS = re.compile(
    r"(?P<drawing>\x1b\[[0-9;]*m|\r)|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]"
)
_MOST_PER_KEY, _MOST_NOTES = 4, 20
STOPPING = "\nStopping after this step, with its work saved. Press Ctrl-C again to stop at once."
# Read now, because a rank that runs in this process puts its own Python first on the PATH.
_IN_ACTIVE_ENVIRONMENT = Path(sys.executable).parent == Path(os.environ.get("PATH", "").split(os.pathsep)[0])


def as_text(text: str, *, colours: bool = False) -> str:
    """Spell out the control characters that would drive a terminal. A log may keep its `colours` and redrawn lines."""
    return _CONTROLS.sub(lambda found: found[0] if colours and found["drawing"] else ascii(found[0])[1:-1], text)


def print_problems(problems: Iterable[Problem], overrule: str = "skip_checks=[NAME]") -> None:
    """Print problems to standard error, the errors last. Many problems with one key are cut short."""
    colour = sys.stderr.isatty() and "NO_COLOR" not in os.environ
    groups: dict[tuple[bool, str, str, str], list[str]] = {}
    for problem in problems:
        label, code = _LABELS[problem.level]
        label = f"\033[{code}m{label}:\033[0m" if colour else f"{label}:"
        tag = f" [{problem.check}]" if problem.check else ""
        lines = groups.setdefault((problem.level == "error", problem.level, problem.check, problem.key), [])
        lines.append(f"{label} {as_text(str(problem))}{tag}")
    for (_, level, _, key), lines in sorted(groups.items(), key=lambda group: group[0][:2]):
        distinct, most = list(dict.fromkeys(lines)), _MOST_NOTES if level == "note" else _MOST_PER_KEY
        print(*distinct[:most], sep="\n", file=sys.stderr)
        if len(distinct) > most:
            print(f"  and {len(distinct) - most} more about {key or 'this'}", file=sys.stderr)
    if any(is_error and check for is_error, _, check, _ in groups):
        print(f"To overrule a check, add {overrule} with its name from the brackets.", file=sys.stderr)


def warn(reason: str, fix: str = "") -> None:
    print_problems([Problem("", None, reason, fix, level="warning")])


def print_or_refuse(problems: Iterable[Problem]) -> None:
    """Print the problems, or raise `Refused` with them all if one is an error."""
    if has_error(problems := list(problems)):
        raise Refused(*problems)
    print_problems(problems)


def command_line(*arguments: str) -> str:
    """Return a batchyard command for the user to paste, started the way that this process was."""
    script = sys.argv[0]
    if Path(script).name != "main.py":
        return shlex.join(["batchyard", *arguments])
    python = Path(sys.executable)
    shown = python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python
    return shlex.join(["python" if _IN_ACTIVE_ENVIRONMENT else str(shown), script, *arguments])


def site_overrides() -> list[str]:
    """Return the overrides with which a user on another machine reaches this site. For a local user there are none."""
    return shlex.split(os.environ.get(SITE_VARIABLE, ""))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 run` or `1,200 runs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
