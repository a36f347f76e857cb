"""Copy a pipe to a log and to standard output, without secrets' values.

It is a process of its own, so that a rank's last output survives its crash. To start quickly, it imports nothing of
ours.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping


class Redactor:
    """Puts `$NAME` in place of each secret's value, in text that comes in pieces."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        # The longest first, since one may hold another.
        self._secrets = sorted(secrets.items(), key=lambda secret: -len(secret[1]))
        self._beginnings = {value[:length] for value in secrets.values() for length in range(1, len(value))}
        self.held = ""

    def whole(self, text: str) -> str:
        for name, value in self._secrets:
            text = text.replace(value, f"${name}")
        return text

    def piece(self, text: str) -> str:
        """Redact the next piece of a stream. An end that may begin a secret is `held` until the next piece."""
        text = self.whole(self.held + text)
        self.held = max(filter(text.endswith, self._beginnings), key=len, default="")
        return text.removesuffix(self.held)


def main(log_path: str, *secret_names: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # Leave the rank's process tree, which the rank may kill. The child ends when the pipe closes.
    if os.fork():
        return
    # Latin-1 gives every byte back as it was.
    redactor = Redactor({name: os.environb[os.fsencode(name)].decode("latin-1") for name in secret_names})
    targets = (os.open(log_path, os.O_WRONLY | os.O_APPEND), 1)

    def write(text: str) -> None:
        for target in targets:
            with contextlib.suppress(OSError):
                os.write(target, text.encode("latin-1"))

    while chunk := os.read(0, 1 << 16):
        write(redactor.piece(chunk.decode("latin-1")))
    write(redactor.held)


if __name__ == "__main__":
    main(*sys.argv[1:])
