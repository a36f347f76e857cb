"""Say plainly why ssh could not log in."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

from batchyard.spec.errors import Problem


def explain_failure(host: str, stderr: str) -> Problem:
    lines = [line for line in stderr.splitlines() if line.strip() and not line.startswith("rsync")]
    last = lines[-1].strip() if lines else "ssh gave no reason"
    if re.search(r"Permission denied|Too many authentication failures", stderr):
        if expiry := _expiry(host):
            fix = "Get a new one from the site, as for any login, and run the command again."
            return Problem("", None, f"{host} refused the login: your ssh certificate expired on {expiry}", fix)
        fix = f"Check the user name and the key in your ssh config, until `ssh {host}` works."
        return Problem("", None, f"{host} refused the login ({last})", fix)
    if "Host key verification failed" in stderr:
        fix = f"Run `ssh {host}`, and compare the key with the one that the site publishes."
        return Problem("", None, f"{host}'s host key is unknown or has changed", fix)
    return Problem("", None, f"{host} cannot be reached ({last})", "Check the name, the network and any VPN.")


def _output(*command: str, text: str = "") -> str:
    with contextlib.suppress(OSError):
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False).stdout
    return ""


def _expiry(host: str) -> str | None:
    """Return when the user's last ssh certificate expired, if all have. The server does not give that as its reason."""
    certificates = _output("ssh-add", "-L")
    for kind, name in re.findall(r"^(certificate|identity)file (.*)", _output("ssh", "-G", host), re.M):
        with contextlib.suppress(OSError):
            certificates += Path(name + "-cert.pub" * (kind == "identity")).expanduser().read_text() + "\n"
    described = _output("ssh-keygen", "-L", "-f", "-", text=certificates)
    last = max(re.findall(r"Valid: .*?(forever|(?<=to )\S+|(?<=before )\S+)", described), default="forever")
    return last.replace("T", " at ") if last < time.strftime("%Y-%m-%dT%H:%M:%S") else None
