"""Write a file that the user has named with an option."""

import sys
from pathlib import Path

from batchyard.console.messages import site_words
from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused


def write_output(path: Path, text: str) -> None:
    text = text.encode(errors="backslashreplace").decode()
    try:
        if path.exists() and not path.is_file():
            # A rename would replace /dev/stdout itself.
            path.write_text(text, encoding="utf-8")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(path.resolve(), text)
    except OSError as error:
        raise Refused(Problem("", None, f"{path} cannot be written: {error.strerror}")) from None
    # On a site it is only on its way to the user's machine.
    if not site_words():
        print(f"Wrote {path}", file=sys.stderr)
