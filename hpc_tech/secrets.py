"""Pass secrets to a job without writing their values anywhere.

Slurm saves a job's environment, and some sites keep it in their accounting. So the values are sealed (encrypted) with a
one-time pad: Slurm gets the random key, and the job's folder the sealed text. Either is noise without the other.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from batchyard.hpc_tech.containers import overriding_copies
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.secrets import is_credential, passwords_in

# sbatch passes variables named SLURM_* even under --export=NONE.
KEY_VARIABLE = "SLURM_BATCHYARD_KEY"
SEALED_FILE = "sealed.sh"
# A job starts in its folder. bash does the unsealing, since starting any Python may need the site's setup.
UNSEALING_LINES = ("# shellcheck source=/dev/null", f"[ ! -e {SEALED_FILE} ] || source ./{SEALED_FILE}")
# These must reach Slurm: sbatch authenticates with SLURM_JWT, and passes every SLURM_* variable to the job.
_NEEDED_BY_SLURM = ("SLURM_JWT", KEY_VARIABLE)
# The first sealed entry. A job that can read it knows that it has the right key.
_MARK = b"sealed"
# A shorter secret would turn up by chance: below the first length in any text, below the second in another variable.
_SHORTEST, _SHORTEST_COPIED = 8, 16
_WORD = re.compile(r"[a-z]{,12}")


def named(names: Iterable[str], env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return those of these variables that are set, with their values."""
    return {name: env[name] for name in names if name in env}


def _secrets(names: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    return named(names, env) | {name: value for name, value in env.items() if is_credential(name, value)}


def secret_values(names: Iterable[str]) -> dict[str, str]:
    """Return the values that must not be written down: these variables, all credentials, and the passwords in them."""
    found = _secrets(names, os.environ)
    for name, value in list(found.items()):
        found |= {f"{name}:password{index or ''}": part for index, part in enumerate(passwords_in(value))}
    return {name: value for name, value in found.items() if len(value) >= _SHORTEST}


def telltale_values(names: Iterable[str]) -> dict[str, str]:
    """Return the secrets that are distinctive enough to search files for.

    Any code may hold a plain word such as the password `postgres` by chance.
    """
    listed = set(names)
    return {name: text for name, text in secret_values(listed).items() if name in listed or not _WORD.fullmatch(text)}


def withheld(names: Iterable[str], env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that Slurm must not get: these, all credentials, and any that holds a copy of one."""
    found = _secrets(names, env)
    long = [value for value in found.values() if len(value) >= _SHORTEST_COPIED and not value.startswith("/")]
    found |= {name: value for name, value in env.items() if any(secret in value for secret in long)}
    return {name: value for name, value in found.items() if name not in _NEEDED_BY_SLURM}


@dataclass(frozen=True)
class Seal:
    # The text of SEALED_FILE, or empty if there are no secrets to pass.
    script: str
    # How sbatch's environment must change: None removes a variable.
    variables: dict[str, str | None]

    def write(self, job_folder: Path) -> None:
        if self.script:
            (job_folder / SEALED_FILE).touch(mode=0o600)
            (job_folder / SEALED_FILE).write_text(self.script)


def seal(cluster: ClusterSpec, env: Mapping[str, str] = os.environ) -> Seal:
    """Encrypt the secrets in the submitting environment, as a script for the job's folder and a key for sbatch."""
    # The user's list replaces the default one, whose secrets must reach the job all the same.
    listed = [*cluster.secrets, *ClusterSpec.model_fields["secrets"].default]
    hidden = withheld(listed, env)
    values = {name: value for name, value in hidden.items() if name in listed or _is_exported(name, cluster)}
    values |= overriding_copies(cluster.software.container, named(listed, values))
    removed = dict.fromkeys([*hidden, *values, KEY_VARIABLE])
    if not values:
        return Seal("", removed)
    # Longest first, since the job's log filter replaces them in order and one may contain another.
    entries = [os.fsencode(f"{name}={values[name]}") for name in sorted(values, key=lambda name: -len(values[name]))]
    text = b"\0".join([_MARK, *entries, b""])
    key = os.urandom(len(text))
    opener = Path(__file__).with_name("unseal.sh").read_text()
    return Seal(f"sealed={_xor(text, key).hex()}\n{opener}", removed | {KEY_VARIABLE: key.hex()})


def _is_exported(name: str, cluster: ClusterSpec) -> bool:
    """Tell whether sbatch's `--export` would pass this variable on. One that the user excludes is not sealed either."""
    export = next((value for option, value in cluster.sbatch.items() if option.lstrip("-") == "export"), None)
    return not isinstance(export, str) or name in export.split(",") or "ALL" in export.upper().split(",")


def _xor(text: bytes, key: bytes) -> bytes:
    return bytes(one ^ other for one, other in zip(text, key, strict=True))


def unseal(job_folder: Path) -> dict[str, str]:
    """Return the secrets that were sealed for this job.

    If the key is missing or wrong there are none, and the job's script has already said so.
    """
    try:
        sealed = (job_folder / SEALED_FILE).read_text().partition("\n")[0].partition("=")[2]
        mark, *entries, _ = _xor(bytes.fromhex(sealed), bytes.fromhex(os.environ[KEY_VARIABLE])).split(b"\0")
    except (FileNotFoundError, KeyError, ValueError):
        return {}
    return dict(os.fsdecode(entry).split("=", 1) for entry in entries) if mark == _MARK else {}
