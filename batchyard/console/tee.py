"""Send what this process prints to a log file as well, or away from standard output."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO


class _Tee:
    def __init__(self, stream: TextIO, log: Any, before_write: Callable[[], None]) -> None:
        self._stream, self._log, self._before_write = stream, log, before_write

    def write(self, text: str) -> int:
        # Neither a full disk nor a closed terminal may end the run. Loggers also keep this object after the log closes.
        with contextlib.suppress(OSError, ValueError):
            self._log.write(text.encode(errors="replace"))
        with contextlib.suppress(OSError):
            self._before_write()
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def tee_to(path: Path, before_write: Callable[[], None]) -> Iterator[None]:
    """The terminal stays attached, so `breakpoint()` works."""
    with path.open("ab", buffering=0) as log:
        out: Any = _Tee(sys.stdout, log, before_write)
        err: Any = _Tee(sys.stderr, log, before_write)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Child processes and compiled code included, so that standard output can hold JSON alone."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
