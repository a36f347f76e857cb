"""Check that the programs and scripts at the start of a shell line exist."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from batchyard.launch.shell.settings import CommandSpec
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

_INTERPRETER = re.compile(r"python[\d.]*|bash|sh|source|\.|perl|Rscript|julia|node")
_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_WRAPPERS = ("exec", "time", "env", "nohup")
# After these the files and the PATH are as they were, so what follows can be checked too.
_HARMLESS = ("echo", "printf", "set", "export", "mkdir", "hostname", "date", "pwd", "true", ":")
# Compute nodes have these, and a login node may not.
_OF_GPU_NODES = re.compile(r"(nvidia|rocm|amd|xpu)-smi|rocminfo")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.S)
_PLAIN = re.compile(r"[\w./+@ -]+")


def check_programs(spec: PlannedSpec) -> Iterator[Problem]:
    cluster, line = spec.cluster, CommandSpec.of(spec).line or ""
    is_local, path = cluster.scheduler == "local", None
    # Setup and modules may bring programs, and an image has its own.
    is_same_software = is_local or not (cluster.setup or cluster.software.model_dump(exclude_defaults=True))
    if is_same_software and "PATH" not in spec.env | cluster.env:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if missing := _first_missing(line, Path.cwd(), path, is_local, is_same_software):
        fix = "Correct the name, or submit from the folder that has it."
        yield Problem("command.line", line, missing, fix, "command")


@remembered
def _first_missing(line: str, folder: Path, path: str | None, is_local: bool, is_same_software: bool) -> str | None:
    """Describe the first program or script of the line that does not exist, or return None.

    The search stops at any command that could create files or change PATH, so that no valid line is refused.
    """
    for pipe in _pipes(line):
        is_harmless = True
        for words in pipe:
            path = None if any(word.startswith("PATH=") for word in words) else path
            while words and (_ASSIGNMENT.fullmatch(words[0]) or words[0] in _WRAPPERS):
                words = words[1:]
            if not words:
                continue
            program, *arguments = words
            if not _PLAIN.fullmatch(program) or program.startswith("-"):
                return None
            for name in filter(None, [program if "/" in program else None, _script_of(program, arguments)]):
                is_known = is_same_software or not Path(name).is_absolute()
                on_path = program in ("bash", "source", ".") and shutil.which(name)
                if is_known and _PLAIN.fullmatch(name) and not os.path.exists(folder / name) and not on_path:  # noqa: PTH110
                    return f"{folder / name} does not exist"
            is_sought = path and "/" not in program and (is_local or not _OF_GPU_NODES.fullmatch(program))
            if is_sought and not shutil.which(program, path=path) and program not in _bash_builtins():
                return f"no program is called {program}"
            if program == "cd" and len(arguments) == 1 and os.path.isdir(folder / arguments[0]):  # noqa: PTH112
                folder /= arguments[0]
            else:
                is_harmless &= program in _HARMLESS and ">" not in arguments
        if not is_harmless:
            return None
    return None


def _script_of(program: str, arguments: list[str]) -> str | None:
    """Return the file that an interpreter or a launcher is told to run."""
    if program in _LAUNCHERS and not {"-m", "--module", "--no-python", "--no_python"} & set(arguments):
        return next((word for word in arguments if word.endswith(".py") and not word.startswith("-")), None)
    rest = [word for word in arguments if not re.fullmatch(r"-[uOBIx]+", word)]
    is_file = _INTERPRETER.fullmatch(Path(program).name or program) and rest and not rest[0].startswith("-")
    return rest[0] if is_file and not rest[0].isdigit() else None


def _pipes(line: str) -> Iterator[list[list[str]]]:
    """Yield each pipe as a list of its commands' words, up to the first syntax that only a shell can follow."""
    lexer = shlex.shlex(line.replace("\\\n", " "), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    pipe: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word in ("|", "|&"):
                pipe.append([])
            elif word.strip("\n") in ("", ";", "&&") and word:
                yield pipe
                pipe = [[]]
            elif word in (">", ">>", "<", ">&", "&>"):
                pipe[-1].append(">")
            elif word.startswith("#") or "`" in word or (word and not word.strip("();<>|&\n")):
                # `||` says what to do if a program is missing, and `(` may make the word before it a function's name.
                return
            else:
                pipe[-1].append(word)
    except ValueError:
        return
    yield pipe


@functools.cache
def _bash_builtins() -> set[str]:
    """Return bash's builtins and keywords, and the functions that it inherits, such as `module`."""
    command = ["bash", "--norc", "-c", "compgen -b -k -A function"]
    return set(subprocess.run(command, capture_output=True, text=True, check=False).stdout.split())
