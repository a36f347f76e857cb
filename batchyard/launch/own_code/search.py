"""Find the scripts and configs that a shell line names, recursively, and rewrite the line to name their copies.

Each step is told whether its file is read `in_place`: by a path that cannot be redirected to a copy.
"""

# Paths are strings here, since pathlib would take most of a sweep's time.
# ruff: noqa: PTH112, PTH118, PTH119, PTH120

import glob
import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from batchyard.launch.own_code import redirect
from batchyard.launch.own_code.code import (
    CONFIG_SUFFIXES,
    SCRIPT_SUFFIXES,
    SHELL_SUFFIXES,
    Code,
    Project,
    is_installed,
    may_be_own_code,
    read_once,
    real_path,
)
from batchyard.launch.own_code.python_search import SearchPath, Start, module_like, search_python
from batchyard.launch.own_code.python_text import mentions_in
from batchyard.launch.own_code.shell_state import Shell
from batchyard.launch.own_code.shell_text import UNKNOWN, Command, Word, commands_in, edited, substitutions_in
from batchyard.spec.memo import remembered

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "!", "{", "}", "fi", "done", "time", "exec", "env",
             "nohup", "export", "local", "readonly", "declare")  # fmt: skip
# These commands do not run the files that they name.
_RUN_NOTHING = ("echo", "printf", "set", "mkdir", "rm", "ls", "test", "[", "[[", "git", "chmod", "exit", "true", ":",
                "tee", "touch", "pwd", "dirname", "basename", "realpath", "readlink")  # fmt: skip
# These commands end at once, so the next one does not count as starting late.
_END_AT_ONCE = ("source", ".", "module", "conda", "ulimit", "hostname", "date", "nproc", "nvidia-smi")
_INTERPRETER = re.compile(r"python[\d.]*|(ba|da|z)?sh|source|\.")
_OUTPUT_OPTION = re.compile(r"(^|[-_.])(o|out|output|outfile|save|dump|write|export|dest|log|logfile|results?|report)"
                            r"([-_.](to|as|file|path|config|cfg|json|yaml|toml))*$", re.I)  # fmt: skip
_INPUT_OPTION = re.compile(r"conf|cfg|deepspeed|param|settings|recipe|args|^-c |^< ", re.I)
_OWN_PATH = re.compile(r'((?:dirname|realpath|readlink)(?: -\S+)* "?)\$\{?(0|BASH_SOURCE(?:\[0\])?)\}?(?=["`) ])')
_DEEPEST = 10

Edits = dict[Word, str]
Values = list[str]


def code_of_line(line: str, variables: dict[str, str], project: Project) -> Code:
    """Return the user's code that a shell line runs."""
    search = _Search(project)
    shell = Shell.starting_in(project.folder, variables)
    search.settings += [(name, value, shell.folders) for name, value in variables.items()]
    search.code.copies[""] = edited(line, search.read(line, shell, in_place=False))
    return search.finish(shell)


def code_of_starts(starts: list[Start], words: frozenset[str], project: Project) -> Code:
    """Return the user's code that these Python processes run. Any of `words` may name a module."""
    search = _Search(project)
    search.words |= words
    search.starts += [(start, False) for start in starts]
    return search.finish(Shell.starting_in(starts[0].cwd, {}))


class _Search:
    def __init__(self, project: Project) -> None:
        self.project, self.code = project, Code(project.folder)
        # The processes that are yet to be followed, each with whether it starts late.
        self.starts: list[tuple[Start, bool]] = []
        self.words: set[str] = set()
        self.written: set[str] = set()
        # Each variable that is set, with its value and the working folders. A program may read it by itself.
        self.settings: list[tuple[str, str, Values]] = []
        # The stack of shell texts that are being read, the innermost last.
        self.reading = [""]
        # The edits of each script. One that is called twice may name code by other words each time.
        self.edits: dict[str, Edits] = {}
        self.steps = 0

    def finish(self, shell: Shell) -> Code:
        for name, value, folders in list(self.settings):
            self.words.add(value)
            for path in list(self._paths(value, name, there := shell.child(PWD=folders))):
                if path not in self.code.digests:
                    self._follow(path, there, [], in_place=True)
        followed = set()
        while self.starts:
            if (entry := self.starts.pop()) not in followed:
                followed.add(entry)
                self._follow_start(*entry, shell)
        for path, edits in self.edits.items():
            # In the copy, $0 gives the original's path, so that the script finds its data and outputs as before.
            text = edited(os.fsdecode(read_once(path) or b""), edits)
            self.code.copies[path] = _OWN_PATH.sub(rf'\1${{\2#"${redirect.VARIABLE}"}}', text)
        return self.code

    def _follow_start(self, start: Start, is_late: bool, shell: Shell) -> None:
        if start.file and start.file.endswith(SHELL_SUFFIXES):
            self.steps += 1
            self._follow(start.file, shell.child(PWD=[start.cwd]), [], in_place=True)
            return
        code, children = search_python(start, module_like(self.words), self.project)
        self.code.add(code)
        self.code.late.update(code.digests if is_late else ())
        self.starts += [(child, True) for child in children]

    def read(self, text: str, shell: Shell, *, in_place: bool) -> Edits:
        """Follow the commands in shell text, and return the edits that make it name the copies."""
        if text in self.reading or len(self.reading) > _DEEPEST:
            return {}
        self.reading.append(text)
        edits: Edits = {}
        for command in commands_in(text):
            edits |= self._command(command, shell, in_place)
            shell.apply_operator(command.ended_by)
        self.reading.pop()
        return edits

    def _command(self, command: Command, shell: Shell, in_place: bool) -> Edits:
        edits: Edits = {}
        for inner in (inner for word in command.words for inner in substitutions_in(word)):
            if inner_edits := self.read(inner.text, shell.child(), in_place=in_place):
                edits[inner] = edited(inner.text, inner_edits)
        words = list(command.words)
        while words and (words[0].text in _KEYWORDS or _ASSIGNMENT.fullmatch(words[0].text)):
            self.steps += words[0].text == "do"
            edits |= self._assign(words.pop(0), shell)
        values = [shell.values_of(word.text) for word in words]
        program = os.path.basename(values[0][0]) if words else ":"
        for names in [*(shell.values_of(word.text) for word in command.outputs), *_written_by(program, values[1:])]:
            self.written.update(path for name in names for path in shell.paths_of(name))
        if shell.apply_builtin(program, values[1:]) or program in _RUN_NOTHING:
            return edits
        steps = self.steps
        edits |= self._program(words, values, shell, in_place)
        for word in command.inputs:
            edits |= self._word(word, "<", [], shell, in_place)
        for document in command.documents:
            self._inline(textwrap.dedent(document), shell, in_place=True)
        self.steps += self.steps == steps and program not in _END_AT_ONCE and command.ended_by != "|"
        return edits

    def _assign(self, word: Word, shell: Shell) -> Edits:
        if not (assignment := _ASSIGNMENT.fullmatch(word.text)):
            return {}
        name, values = assignment[1], shell.values_of(assignment[2])
        shell.assign(name, values)
        self.settings += [(name, value, shell.folders) for value in values]
        return {word: f"{name}={redirect.search_path_word(assignment[2])}"} if name == "PYTHONPATH" else {}

    def _program(self, words: list[Word], values: list[Values], shell: Shell, in_place: bool) -> Edits:
        edits: Edits = {}
        before, has_script = "", False
        for index, (word, choices) in enumerate(zip(words, values, strict=True)):
            self.words.update(value.rpartition("=")[2] for value in choices)
            if word.text.startswith("PYTHONPATH="):
                edits |= self._assign(word, shell)
            elif re.fullmatch(r"-[uB]*m|--module", before) and not has_script:
                if has_script := self._module(choices, shell, in_place):
                    edits[words[index - 1]] = redirect.MODULE_WORD
            elif found := self._word(word, before, values[index + 1 :], shell, in_place):
                edits |= found
                has_script |= choices[0].endswith(SCRIPT_SUFFIXES)
            # An interpreter's own options come between it and its script.
            if not (_INTERPRETER.fullmatch(before) and re.fullmatch(r"-[uOBIex]+", choices[0])):
                before = os.path.basename(choices[0]) or choices[0] or "''"
        return edits

    def _module(self, names: Values, shell: Shell, in_place: bool) -> bool:
        """Follow the module after `-m`, and return whether it is one of the user's."""
        starts = [
            Start(None, name, folder, _search_path(folder, folder, shell, in_place), in_place)
            for name in module_like(names)
            for folder in shell.folders
        ]
        own = [start for start in starts if search_python(start, frozenset(), self.project)[0].digests]
        self.starts += [(start, self.steps > 0) for start in own]
        return bool(own)

    def _word(self, word: Word, before: str, arguments: list[Values], shell: Shell, in_place: bool) -> Edits:
        """Follow the files that one word names, and return its edits.

        `before` is the previous word, if there is one.
        """
        edits: Edits = {}
        for value in shell.values_of(word.text):
            key, _, name = value.rpartition("=")
            paths = list(self._paths(value, before, shell))
            if key and not paths and " " not in value:
                paths = [path for item in name.strip("[]").split(",") for path in self._paths(item, key, shell)]
            # A glob may expand to several words, so it cannot be rewritten as one.
            is_pattern = glob.has_magic(name) and not key
            for path in paths:
                self._follow(path, shell, arguments, in_place=in_place or is_pattern, run_by=before)
                edits |= {} if is_pattern else {word: redirect.file_word(word.text)}
            if not paths and re.search(r"\s", value):
                # Only text that the shell does not expand can be rewritten.
                is_literal = re.fullmatch(r"-\w*c", before) and re.fullmatch(r"'[^']*'|\"[^$`\\\"]*\"", word.text)
                if inner := self._inline(value, shell, in_place=in_place or not is_literal):
                    edits |= {word: shlex.quote(edited(value, inner))} if is_literal else {}
            elif not before and "/" not in value:
                self._command_on_path(value, shell, arguments)
        return edits

    def _inline(self, text: str, shell: Shell, *, in_place: bool) -> Edits:
        """Follow text that may itself be a Python or shell program, as after `-c`."""
        if not (found := mentions_in(os.fsencode(text))) or not found.imports:
            return self.read(text, shell.child(), in_place=in_place)
        for folder in shell.folders:
            search_path = _search_path(folder, folder, shell, True)
            self.starts += [(Start(None, name, folder, search_path, True), self.steps > 0) for _, name in found.imports]
        return {}

    def _command_on_path(self, program: str, shell: Shell, arguments: list[Values]) -> None:
        path = _on_path(program, shell.values_of("$PATH")[0], shell.folders[0])
        if not path or not _first_line(path).startswith(b"#!"):
            return
        if not is_installed(os.path.dirname(path)) and not is_installed(os.path.dirname(real_path(path))):
            self._follow(real_path(path), shell, arguments, in_place=True)
        elif b"python" in _first_line(path) and (found := mentions_in(read_once(path) or b"")):
            # It may be the entry point of an editable install.
            self.starts += [
                (Start(None, name, shell.folders[0], (), False), self.steps > 0) for _, name in found.imports
            ]

    def _paths(self, name: str, before: str, shell: Shell) -> Iterator[str]:
        """Yield the scripts and configs that a word names."""
        is_input = name.endswith(".json") and _INPUT_OPTION.search(f"{before} {os.path.basename(name)}")
        is_config = name.endswith(CONFIG_SUFFIXES) or is_input
        is_run = _INTERPRETER.fullmatch(before) or (not before and "/" in name)
        is_script = name.endswith(SCRIPT_SUFFIXES)
        if not (is_config or is_script or is_run or name.startswith("./")) or "\0" in name or name.startswith("-"):
            return
        if _OUTPUT_OPTION.search(before):
            self.written.update(shell.paths_of(name))
        # A config whose name is only partly known is not globbed for, since a match might be an output.
        names = shell.matches(name) if is_script or (is_config and UNKNOWN not in name) else [name]
        for found in (path for name in names for path in shell.paths_of(name)):
            path = f"{found}/__main__.py" if before.startswith("python") and os.path.isdir(found) else found
            if path in self.written or not may_be_own_code(path):
                continue
            start = _first_line(path)
            # A compiled program after the first step may have been built by that.
            is_program = start.startswith(b"#!") or (is_run and not (start.startswith(b"\x7fELF") and self.steps))
            named_by = os.fsencode(self.reading[-1])
            if (is_config or is_script or is_program) and self.code.is_input_file(path, named_by, self.project):
                yield path

    def _follow(self, path: str, shell: Shell, arguments: list[Values], *, in_place: bool, run_by: str = "") -> None:
        in_place = self.code.add_file(path, self.project, in_place=in_place)
        content, start, is_late = read_once(path) or b"", _first_line(path), self.steps > 0
        is_python = b"python" in start if start.startswith(b"#!") else run_by.startswith("python")
        if path.endswith((*CONFIG_SUFFIXES, ".json")):
            self.words.update(_words_of_config(content))
        elif path.endswith(".py") or (is_python and not path.endswith(SHELL_SUFFIXES)):
            for folder in shell.folders:
                search_path = _search_path(os.path.dirname(path), folder, shell, in_place)
                self.starts.append((Start(path, None, folder, search_path, in_place), is_late))
        elif (path.endswith(SHELL_SUFFIXES) or not path.endswith(SCRIPT_SUFFIXES)) and b"\0" not in content:
            with shell.running(path, arguments, is_sourced=run_by in ("source", ".")) as inner:
                edits = self.read(os.fsdecode(content), inner, in_place=in_place)
            if not in_place:
                self.edits.setdefault(path, {}).update(edits)
            # bash reads a script as it goes.
            is_late |= self.steps > 1
        if is_late:
            self.code.late.add(path)


@remembered
def _first_line(path: str) -> bytes:
    # Not a pipe or a device, whose opening may block.
    try:
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.readline(200)
    except OSError:
        pass
    return b""


@remembered
def _on_path(program: str, path: str, cwd: str) -> str | None:
    folders = [os.path.dirname(sys.executable), *(os.path.join(cwd, entry) for entry in path.split(os.pathsep))]
    return shutil.which(program, path=os.pathsep.join(folders))


@remembered
def _words_of_config(content: bytes) -> frozenset[str]:
    """Return a config's values that may name a module, as in `_target_: models.Big`."""
    return module_like(re.findall(r"[:=-] *[\"']?([\w.:]+)", os.fsdecode(content)))


def _written_by(program: str, arguments: list[Values]) -> list[Values]:
    if program in ("tee", "touch"):
        return arguments
    is_in_place = program == "sed" and any(choices[0].startswith("-i") for choices in arguments)
    return arguments[-1:] if is_in_place or program in ("cp", "mv", "ln") else []


def _search_path(first: str, cwd: str, shell: Shell, in_place: bool) -> SearchPath:
    entries = (entry for value in shell.values_of("$PYTHONPATH") for entry in value.split(os.pathsep))
    folders = (real_path(os.path.join(cwd, entry)) for entry in entries if UNKNOWN not in entry)
    return tuple((folder, in_place) for folder in (first, *folders))
