"""Run bash on a site and copy files to it: through the user's own ssh and rsync, or right here on its login node."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from batchyard.hpc_tech.staging.logins import explain_failure
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered

# Printed before each script's output, to tell that from the greeting of a login shell.
_OUTPUT_MARKER = "--- batchyard ---"
_SSH_FAILED = 255
# rsync's statuses for a stream that broke, a signal and a timeout.
_BROKEN_TRANSFER = (10, 12, 20, 30, 35, _SSH_FAILED)
_TRIES = 4
# rsync's status when files vanish during a transfer, as they do in a run that is still going.
_FILES_VANISHED = 24


class ScriptFailed(Exception):
    """A script on the site failed. The message is the end of its output."""


class Shell:
    """A shell on this machine."""

    def _command(self) -> list[str]:
        return ["bash", "-s"]

    def _connection_lost(self, stderr: str) -> None:
        """Handle ssh's exit status for a lost connection. A local shell has none to lose, and `Ssh` raises here."""

    def _start(self, script: str, stderr: IO[bytes] | None) -> subprocess.Popen[bytes]:
        """Start the script and skip the shell's greeting.

        The script goes through standard input, so that no process list shows it and any login shell can take it.
        """
        process = subprocess.Popen(self._command(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(os.fsencode(f"printf '\\n%s\\n' '{_OUTPUT_MARKER}'\n{script}\n"))
            process.stdin.flush()
        while (line := process.stdout.readline()) and line != f"{_OUTPUT_MARKER}\n".encode():
            pass
        return process

    def run(self, script: str, *, show_errors: bool = False) -> tuple[str, str]:
        """Run a script, and return its standard output and error. Raises `ScriptFailed`."""
        # `exit` would run ~/.bash_logout, which may print.
        whole = f'(\n{script}\n) </dev/null; exec sh -c "exit $?"'
        with tempfile.TemporaryFile() as errors:
            with self._start(whole, None if show_errors else errors) as process:
                assert process.stdout
                try:
                    output = os.fsdecode(process.stdout.read())
                except KeyboardInterrupt:
                    process.terminate()
                    raise
            errors.seek(0)
            stderr = errors.read().decode(errors="replace")
        if process.returncode == _SSH_FAILED:
            self._connection_lost(stderr)
        if process.returncode:
            raise ScriptFailed(" ".join((stderr or output).split())[-600:])
        return output, stderr

    def attach(self, script: str, request: str, output: IO[bytes]) -> int:
        """Run a script that ends by starting a program, stream its output, and return its exit status.

        The program reads the line `request` from its input, which stays open until this process ends.
        """
        with self._start(f"{{\n{script}\n}}\n{request}", None) as process:
            assert process.stdout
            for line in process.stdout:
                output.write(line)
                output.flush()
            # Wait here, because leaving the `with` block would close the program's input first.
            process.wait()
        if process.returncode == _SSH_FAILED:
            self._connection_lost("")
        return process.returncode


class Ssh(Shell):
    def __init__(self, host: str, transfer_host: str | None = None) -> None:
        for program in ("ssh", "rsync"):
            if not shutil.which(program):
                raise Refused(Problem("cluster.host", host, f"this machine has no {program}", "Install it."))
        self.host, self._transfer_host = host, transfer_host or host
        self.bytes_sent = 0
        self._log_in()

    def _log_in(self) -> None:
        """Open the shared connection now, where a refusal can be explained. ssh asks for passwords on the terminal."""
        ssh = _ssh_to(self.host)
        if subprocess.run([*ssh, "-O", "check", self.host], capture_output=True, check=False).returncode == 0:
            return
        # A file, because the background connection may keep a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            quiet = subprocess.DEVNULL
            if subprocess.call([*ssh, self.host, "true"], stdin=quiet, stdout=quiet, stderr=errors):
                errors.seek(0)
                raise Refused(explain_failure(self.host, errors.read()))

    def _command(self) -> list[str]:
        return [*_ssh_to(self.host), self.host, "bash -l -s"]

    def _connection_lost(self, stderr: str) -> None:
        fix = "Jobs go on without it. Run the command again."
        raise Refused(Problem("", None, f"The connection to {self.host} broke. {stderr}".strip(), fix))

    def send(self, sources: Sequence[str], folder: Path, *options: str) -> None:
        """Copy files into a folder on the site. As in rsync, a source that ends in a slash stands for its contents."""
        self._rsync([*options, *_protected(folder), "--", *sources, f"{self._transfer_host}:{folder}/"])

    def receive(self, folder: Path, target: Path, *options: str) -> None:
        target.mkdir(parents=True, exist_ok=True)
        self._rsync([*options, *_protected(folder), "--", f"{self._transfer_host}:{folder}/", f"{target.absolute()}/"])

    def _rsync(self, arguments: list[str]) -> None:
        """Run rsync, and retry if the connection breaks. A partly sent file is resumed from a hidden folder."""
        host = self._transfer_host
        command = ["rsync", "-rL", "--partial-dir=.partial", "--progress", "--stats", "-e", shlex.join(_ssh_to(host))]
        for tries in range(1, _TRIES + 1):
            status, stderr = self._transfer([*command, *arguments])
            if status in (0, _FILES_VANISHED):
                return
            if re.search(r"Permission denied \(|Host key verification|Could not resolve|Connection refused", stderr):
                raise Refused(explain_failure(host, stderr))
            if status not in _BROKEN_TRANSFER or tries == _TRIES or re.search("No space|quota", stderr):
                fix = "Run the command again: it resumes where it stopped."
                raise Refused(Problem("", None, f"rsync with {host} failed: {' '.join(stderr.split())[:600]}", fix))
            print(f"The connection to {host} broke; resuming the transfer.", file=sys.stderr)
            time.sleep(tries)

    def _transfer(self, command: list[str]) -> tuple[int, str]:
        live, name = sys.stderr.isatty(), ""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace"
            ) as process:
                for line in process.stdout or ():
                    if sent := re.match(r"Total bytes sent: ([\d,.]+)", line):
                        self.bytes_sent += int(re.sub(r"\D", "", sent[1]))
                    elif not (progress := re.match(r"\s+\S+\s+(\d+%\s+\S+\s+\S+)", line)):
                        name = line.strip() or name
                    elif live:
                        print(f"\r\033[K  {name[-40:]}  {progress[1]}", end="", file=sys.stderr, flush=True)
            print("\r\033[K" * live, end="", file=sys.stderr)
            errors.seek(0)
            return process.returncode, errors.read()


def _protected(path: Path) -> list[str]:
    """Return `--protect-args` only if the path needs it, since the rsync of macOS does not know the option."""
    return [] if shlex.quote(str(path)) == str(path) else ["--protect-args"]


@remembered
def _ssh_to(host: str) -> list[str]:
    """Return the ssh command for a host.

    All calls share one connection (the user's own, if one is set up), so that a second factor is asked for only once.
    """
    settings = subprocess.run(["ssh", "-G", host], capture_output=True, text=True, check=False).stdout.splitlines()
    options = ["ControlMaster=auto", "RemoteCommand=none"]
    if not any(line.startswith("controlpath ") for line in settings):
        # Short, since a socket's path holds about 100 bytes.
        folder = Path(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"batchyard-ssh-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise Refused(Problem("", None, f"{folder} belongs to another user", "Set ControlPath in your ssh config."))
        options.append(f"ControlPath={folder}/%C")
    defaults = {"controlpersist no": "ControlPersist=1h", "serveraliveinterval 0": "ServerAliveInterval=15"}
    options += [option for unset, option in defaults.items() if unset in settings]
    return ["ssh", "-T", *(f"-o{option}" for option in options)]
