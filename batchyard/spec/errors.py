"""What users are told when a spec is refused or a run cannot go on."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning", "unchecked", "note"]


@dataclass(frozen=True)
class Problem:
    """One finding about a spec. `check` is the name under which `skip_checks` overrules it."""

    key: str
    value: object
    reason: str
    fix: str = ""
    check: str = ""
    level: Level = "error"

    def __str__(self) -> str:
        subject = self.key if self.value is None else f"{self.key}={self.value}"
        sentences = " ".join(part for part in (self.reason.rstrip(".") + ".", self.fix) if part)
        return f"{subject}: {sentences}" if subject else sentences


class Refused(Exception):
    """Raised for problems that are found before anything starts. The command exits with status 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def has_error(problems: Iterable[Problem]) -> bool:
    return any(problem.level == "error" for problem in problems)


class RunError(Exception):
    """An expected fault in a running action. Its message names the cause and the fix, so it needs no traceback."""


class MachineFault(RunError):
    """A fault of the machine and not of the run, so that another try, or another node, may succeed."""


class Interrupted(BaseException):
    """Raised by an action that was asked to stop, once its work is saved. `except Exception` does not catch it."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice meant by a misspelt word, or lists the choices if they are few."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.6):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}." if 0 < len(known) <= 20 else ""
