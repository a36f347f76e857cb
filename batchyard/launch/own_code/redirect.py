"""Redirect a rewritten shell line's paths to the copies. It runs with the line, and sees its variables and folder.

The copies lie under `$BATCHYARD_CODE`, each at its original's full path. This file is put there too, and is run by any
Python, without batchyard.
"""

import os
import re
import runpy
import sys

VARIABLE = "BATCHYARD_CODE"
PYTHON_VARIABLE = "BATCHYARD_CODE_PYTHON"
INSTALLS_VARIABLE = "BATCHYARD_CODE_INSTALLS"
NAME = ".redirect.py"
# Without the variable, the shell must stop and not go on to the edited file.
_SELF = f'"${{{VARIABLE}:?}}/{NAME}"'
# Replaces `-m`, which would import from the working folder. Launchers take it for a script.
MODULE_WORD = _SELF


def file_word(word: str) -> str:
    """Return shell text that expands to this word with its paths replaced by their copies."""
    return f'"$("${PYTHON_VARIABLE}" -IS {_SELF} --file {word})"'


def search_path_word(word: str) -> str:
    """Return shell text that expands to this PYTHONPATH with the copies added."""
    return f'"$(_by_path={word}; "${PYTHON_VARIABLE}" -IS {_SELF} --search-path "$_by_path")"'


def search_path(entries: str, top: str, installs: str) -> str:
    """Return a PYTHONPATH of `entries` and `installs`, with each folder's copy before the folder."""
    folders = [entry or "." for entry in ":".join(filter(None, (entries, installs))).split(":") if entries or installs]
    copies = ((_copy_of(folder, top), folder) for folder in folders)
    return ":".join(dict.fromkeys(entry for pair in copies for entry in pair))


def _copy_of(path: str, top: str) -> str:
    """Return the path's copy, or the path itself if there is none or only a link back to the original."""
    real = os.path.realpath(path)
    copy = real if real.startswith(f"{top}/") else top + real
    return copy if os.path.exists(copy) and os.path.realpath(copy) == copy else path  # noqa: PTH110


def _with_copies(word: str, top: str) -> str:
    """Replace the paths in a shell word by their copies. The word is a path, or an option whose value has paths."""
    if (copy := _copy_of(word, top)) != word:
        return copy
    key, equals, value = word.rpartition("=")
    return key + equals + re.sub(r"[^\[\],]+", lambda item: _copy_of(item[0], top), value)


def _main(top: str, first: str, rest: "list[str]") -> None:
    if first == "--file":
        print(" ".join(_with_copies(word, top) for word in rest))
    elif first == "--search-path":
        print(search_path(rest[0], top, os.environ[INSTALLS_VARIABLE]))
    else:
        # DeepSpeed's launcher puts its option before the script's first argument.
        if first.startswith("--local_rank"):
            first, rest = rest[0], [first, *rest[1:]]
        sys.path[0], sys.argv = _copy_of(".", top), [first, *rest]
        runpy.run_module(first, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(os.environ[VARIABLE], sys.argv[1], sys.argv[2:])
