"""Write a file that the user has named with an option."""

import sys
from pathlib import Path

from batchyard.console.messages import site_overrides
from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused


def write_output(path: Path, content: str | bytes) -> None:
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():
            # A rename would replace /dev/stdout itself.
            path.write_bytes(content)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(path.resolve(), content)
    except OSError as error:
        raise Refused(Problem("", None, f"{path} cannot be written: {error.strerror}")) from None
    # On a site it is only on its way to the user's machine.
    if not site_overrides():
        print(f"Wrote {path}", file=sys.stderr)
