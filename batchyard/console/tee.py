"""Send what this process prints to a log file as well."""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from batchyard.console import relay

# How long to wait for the relay to finish. A program that is left in the background keeps its pipe open for ever.
_DRAIN_SECONDS = 0.5


class _Tee:
    """A stream that writes Python's own output to the log, and with `echo` to the original stream.

    It skips the relay, so that the text is in the log at once, and in order with the progress bar.
    """

    def __init__(
        self, stream: TextIO, log: BinaryIO, secrets: Mapping[str, str], echo: Callable[[], None] | None
    ) -> None:
        self.stream, self._log, self._redactor, self._echo = stream, log, relay.Redactor(secrets), echo

    def write(self, text: str) -> int:
        self._send(self._redactor.piece(text))
        return len(text)

    def finish(self) -> None:
        self._send(self._redactor.held)
        self._redactor.held = ""

    def _send(self, text: str) -> None:
        # Neither a full disk nor a closed terminal may end the run. Loggers also keep this object after the log closes.
        with contextlib.suppress(OSError, ValueError):
            self._log.write(text.encode(errors="backslashreplace"))
        if self._echo or self._log.closed:
            with contextlib.suppress(OSError, ValueError):
                if self._echo:
                    self._echo()
                self.stream.write(text)
                self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def logged(path: Path, secrets: Mapping[str, str], echo: Callable[[], None] | None = None) -> Iterator[None]:
    """Log all output, that of subprocesses and compiled code too, without the values of `secrets`.

    With `echo`, which is called before each of Python's writes, the output also goes where it went before.
    """
    with path.open("ab", buffering=0) as log, contextlib.ExitStack() as undo:
        tees = [_Tee(stream, log, secrets, echo) for stream in (sys.stdout, sys.stderr)]
        relays = undo.enter_context(contextlib.ExitStack())
        if echo:
            for owner, name in ((tees[0], "stream"), (tees[1], "stream"), (sys, "__stderr__")):
                relays.enter_context(_bypassing(owner, name))
            undo.enter_context(_replaced(sys, "breakpointhook", _breakpoint_after(relays.close)))
        for name, descriptor, tee in zip(("stdout", "stderr"), (1, 2), tees, strict=True):
            relays.enter_context(_relayed(descriptor, path, secrets, echo=bool(echo)))
            undo.enter_context(_replaced(sys, name, tee))
            undo.callback(tee.finish)
        yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _bypassing(owner: object, name: str) -> Iterator[None]:
    """Keep a stream on the terminal while its descriptor leads to a relay."""
    stream = getattr(owner, name)
    try:
        stream.flush()
        descriptor = os.dup(stream.fileno())
    except (OSError, ValueError, AttributeError):
        # A notebook's stream has no descriptor.
        yield
        return
    copy = os.fdopen(descriptor, "w", encoding=stream.encoding, errors=stream.errors)
    try:
        with _replaced(owner, name, copy):
            yield
    finally:
        with contextlib.suppress(OSError):
            copy.close()


@contextlib.contextmanager
def _relayed(descriptor: int, log: Path, secrets: Mapping[str, str], *, echo: bool) -> Iterator[None]:
    """Send a file descriptor to the log through a relay process."""
    command = [sys.executable, "-S", "-P", relay.__file__, str(log), *secrets]
    target, pipe = descriptor if echo else subprocess.DEVNULL, subprocess.PIPE
    env = {**os.environ, **secrets}
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=target, stderr=pipe, start_new_session=True) as process:
        assert process.stdin and process.stderr
        original = os.dup(descriptor)
        try:
            if process.wait() == 0:
                os.dup2(process.stdin.fileno(), descriptor)
            yield
        finally:
            os.dup2(original, descriptor)
            os.close(original)
            process.stdin.close()
            # Its standard error ends when it does.
            select.select([process.stderr], [], [], _DRAIN_SECONDS)


def _breakpoint_after(release_terminal: Callable[[], None]) -> Callable[..., None]:
    """Return a breakpoint hook that releases the terminal before pdb starts.

    pdb edits lines only if descriptor 1 is the terminal. Any other debugger is left alone.
    """

    def hook() -> None:
        import pdb

        release_terminal()
        pdb.Pdb().set_trace(sys._getframe(1))

    is_pdb = sys.breakpointhook is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ
    return hook if is_pdb else sys.breakpointhook
