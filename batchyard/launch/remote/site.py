"""An open connection to a site, with the root folder there."""

import json
import shlex
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.hpc_tech.software import shell_path
from batchyard.hpc_tech.staging import listings
from batchyard.hpc_tech.staging.record import StagedEnvironment, record_file
from batchyard.hpc_tech.staging.shell import ScriptFailed, Shell, Ssh
from batchyard.hpc_tech.storage import project_root
from batchyard.runs.folder import Root
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import Spec


@dataclass(frozen=True)
class Site:
    shell: Shell
    # Its paths are the site's, so only `shell` may look at them.
    root: Root

    @classmethod
    def open(cls, spec: Spec) -> "Site":
        cluster = spec.cluster
        if not cluster.host:
            return cls(Shell(), Root.locate(spec.root, project_root(cluster)))
        shell = Ssh(cluster.host, cluster.transfer_host)
        return cls(shell, Root(Path(_run(shell, _root_script(spec.root, cluster)))))

    @property
    def is_remote(self) -> bool:
        return isinstance(self.shell, Ssh)

    @property
    def ssh(self) -> Ssh:
        assert isinstance(self.shell, Ssh)
        return self.shell

    @property
    def hub_cache(self) -> Path:
        return self.root.staged_dir / "hub"

    def run(self, script: str) -> str:
        return _run(self.shell, script)

    def missing(self, paths: Sequence[Path]) -> list[Path]:
        return self._failing(paths, lambda path: f"test -e {shlex.quote(str(path))}")

    def not_whole(self, paths: Sequence[Path]) -> list[Path]:
        """Return those of the listings that are missing, or that name a missing file."""
        return self._failing(paths, listings.is_whole_line)

    def _failing(self, paths: Sequence[Path], test: Callable[[Path], str]) -> list[Path]:
        answers = self.run("\n".join([*(f"{test(path)}; echo $?" for path in paths), "true"]))
        return [path for path, answer in zip(paths, answers.split(), strict=True) if answer != "0"]

    def write(self, path: Path, text: str) -> None:
        folder, new, name = (shlex.quote(str(part)) for part in (path.parent, path.with_name(f".{path.name}"), path))
        self.run(f"mkdir -p {folder} && printf %s {shlex.quote(text)} >{new}.$$ && mv {new}.$$ {name}")

    def environment(self, cluster: ClusterSpec) -> StagedEnvironment | None:
        text = self.run(f"cat {shlex.quote(str(record_file(cluster, self.root)))} 2>/dev/null; true")
        return StagedEnvironment(**json.loads(text)) if text else None

    def send_version(self, sources: Sequence[str], folder: Path, *options: str) -> None:
        """Send a version of some files to a folder that then never changes, or restore what a purge took from it.

        Files that the latest version beside it has are hard-linked, not sent again.
        """
        partial, listing = folder.with_name(f".{folder.name}"), folder / listings.OF_VERSION
        final, unfinished, parent = (shlex.quote(str(path)) for path in (folder, partial, folder.parent))
        # The folder's modification time tells `clean` which version was staged last.
        found = f"if {listings.is_whole_line(listing)}; then touch -c {final}; echo /; "
        found += f"else mkdir -p {unfinished} && \\ls -t {parent}; fi"
        latest = self.run(found).split()
        if latest == ["/"]:
            return
        earlier = [folder.name] if folder.name in latest else latest[:1]
        self.ssh.send(sources, partial, *options, *(f"--link-dest=../{name}" for name in earlier))
        move = f"find . -type d -exec mkdir -p {final}/{{}} \\; -o -exec mv -f {{}} {final}/{{}} \\;"
        # A purged folder is refilled file by file, since jobs may be reading the rest. mv's complaints about files that
        # are hard links of each other are dropped.
        refill = f"(cd {unfinished} && {move})"
        place = f"if [ -d {final} ]; then {refill} 2>/dev/null; rm -rf {unfinished}; else mv {unfinished} {final}; fi"
        write = listings.write_line(partial / listing.name)
        self.run(f"[ ! -d {unfinished} ] || {{ {write} && {place}; }} && touch {final}")
        if self.not_whole([listing]):
            raise Refused(Problem("", None, f"On the site: {folder} lacks files", "Delete it, and stage again."))


def _run(shell: Shell, script: str) -> str:
    try:
        return shell.run(script)[0]
    except ScriptFailed as error:
        raise Refused(Problem("", None, f"On the site: {error}")) from None


def _root_script(given: str | None, cluster: ClusterSpec) -> str:
    """Return shell code that prints the root, chosen as on the site itself but with ~/batchyard as the last resort."""
    lines = [f"root={shell_path(given)}" if given else "root=${BATCHYARD_ROOT-}"]
    if cluster.storage.root:
        template = string.Template(cluster.storage.root)
        values = {name: f"\0${{{name}:?}}\0" for name in template.get_identifiers()}
        parts = template.safe_substitute(values | ({"account": cluster.account} if cluster.account else {})).split("\0")
        path = "".join(f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts))
        lines.append(f'[ -z "$root" ] && own=$(printf %s {path}) && [ -d "${{own%/*}}" ] && root=$own')
    lines += ["root=${root:-batchyard}", "[[ $root == /* ]] || root=$HOME/$root", 'printf %s "$root"']
    return "\n".join(lines)
