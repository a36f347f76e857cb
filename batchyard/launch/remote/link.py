"""Call batchyard on a site. This machine remembers how, so that `status` needs only the site's name."""

import dataclasses
import io
import json
import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from batchyard.console.tables import terminal_width
from batchyard.hpc_tech.secrets import named
from batchyard.hpc_tech.staging import listings
from batchyard.hpc_tech.staging.shell import Ssh
from batchyard.launch.remote.bundle import Bundle
from batchyard.launch.remote.site import Site
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.paths import SITE_VARIABLE

_BROKEN = "error: The staged environment does not start on the site. Run the stage command again."


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "batchyard/sites")


@dataclass(frozen=True)
class Link:
    cluster: str
    host: str
    transfer_host: str | None
    internet: bool
    root: str
    setup: list[str]
    python: str
    bundle: Bundle
    secrets: list[str]
    # The local folders whose scripts have been sent.
    own_code: list[str]
    # The overrides that name the site on a command line.
    words: list[str]
    # The files and folders here that have been staged.
    staged: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def recall(cls, cluster: str | None, host: str | None) -> "Link | None":
        """Return the most recently saved link for this cluster and host. None for either matches any."""
        for path in sorted(_folder().glob("*.json"), key=lambda path: -path.stat().st_mtime):
            record = files.read_json(path)
            if record and cluster in (None, record["cluster"]) and host in (None, record["host"]):
                # Format 1 stored one folder or none.
                folders = own if isinstance(own := record["own_code"], list) else [own] * bool(own)
                return cls(**record | {"bundle": Bundle(**record["bundle"]), "own_code": folders})
        return None

    def remember(self) -> None:
        _folder().mkdir(parents=True, exist_ok=True)
        files.write_json(_folder() / f"{self.cluster.replace('/', '-')}@{self.host}.json", dataclasses.asdict(self))

    def open(self) -> Site:
        return Site(Ssh(self.host, self.transfer_host), Root(Path(self.root)))

    def call(self, site: Site, request: Mapping[str, object], output: IO[bytes] | None = None) -> int:
        """Send a request to `cli/at_site.py` on the site, stream its output, and return its exit status.

        Secrets travel inside the request, which only the two processes see.
        """
        env = {
            **named(self.secrets),
            "BATCHYARD_ROOT": self.root,
            "BATCHYARD_CONF": os.pathsep.join(self.bundle.conf),
            "HF_HUB_CACHE": str(site.hub_cache),
            "HF_DATASETS_CACHE": str(site.root.cache_dir / "datasets"),
            **({} if self.internet else {"HF_HUB_OFFLINE": "1"}),
            SITE_VARIABLE: shlex.join(self.words),
            **({"COLUMNS": str(width)} if (width := terminal_width()) < math.inf else {}),
        }
        python, cwd = shlex.quote(self.python), shlex.quote(self.bundle.cwd)
        script = [
            f"trap 'echo {_BROKEN} >&3; exit 2' EXIT",
            *("exec 3>&2; { true", *self.setup, "} </dev/null &>/dev/null"),
            f"{listings.is_whole_line(Path(self.bundle.code, listings.OF_VERSION))} || exit",
            f"test -x {python} && mkdir -p {cwd} && cd {cwd} || exit",
            f"exec {python} -u {shlex.quote(self.bundle.code)} 3>&-",
        ]
        sys.stdout.flush()
        return site.shell.attach("\n".join(script), json.dumps({**request, "env": env}), output or sys.stdout.buffer)

    def ask(self, site: Site, arguments: Sequence[str]) -> Any:
        """Run a command on the site with `--json`, and return the parsed output. Its errors go to the terminal."""
        answer = io.BytesIO()
        if self.call(site, {"arguments": [*arguments, "--json"]}, answer):
            raise Refused(Problem("", None, f"`{arguments[0]}` failed on {self.host}"))
        return json.loads(answer.getvalue())
