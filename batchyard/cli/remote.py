"""`batchyard COMMAND cluster=NAME`: run a command on the site that this machine has staged to."""

import argparse
import dataclasses
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from batchyard.cli.output_files import write_output
from batchyard.console.messages import command_line
from batchyard.launch.remote.bundle import send_bundle
from batchyard.launch.remote.link import Link
from batchyard.spec.errors import Problem, Refused


def _find_link(arguments: Sequence[str]) -> Link | None:
    given = {key: value for key, _, value in (argument.partition("=") for argument in arguments)}
    cluster, host = given.get("cluster"), given.get("cluster.host")
    return Link.recall(cluster, host) if cluster or host else None


def require_link(arguments: Sequence[str]) -> Link:
    """Return the link to the site that the arguments name, or refuse if this machine has not staged to it."""
    if link := _find_link(arguments):
        return link
    named = [argument for argument in arguments if argument.startswith("cluster")]
    fix = f"Start with `{command_line('stage', *named)} ...`. On the site itself, leave it out and give --root."
    raise Refused(Problem("", None, f"This machine has not staged to {' '.join(named) or 'that site'}", fix))


def run_at_site(name: str, parser: argparse.ArgumentParser, arguments: list[str]) -> int | None:
    """Run a command on a site, bring back the files that it writes, and return its exit status.

    Return None for a `resume` whose `cluster` overrides name no staged site, since they are then a change to the run.
    """
    if name == "resume" and not _find_link(arguments):
        return None
    link = require_link(arguments)
    site_keys = ("cluster.host=", "cluster.transfer_host=") if name == "resume" else ("cluster.",)
    arguments = [argument for argument in arguments if not argument.startswith(("cluster=", *site_keys))]
    options, site = parser.parse_intermixed_args(arguments), link.open()
    if name == "resume":
        is_own = str(Path.cwd()) in link.own_code
        link = dataclasses.replace(link, bundle=send_bundle(site, [], link.secrets, own_code=is_own))
        return link.call(site, {"arguments": [name, *arguments], "overruled": True})
    # An option that takes a path names a file to write, which the user wants on this machine.
    targets = {option: path for option, path in vars(options).items() if isinstance(path, Path)}
    if not targets:
        return link.call(site, {"arguments": [name, *arguments]})
    there = site.root.staged_dir / "outgoing" / os.urandom(6).hex()
    try:
        redirected = [f"--{option}={there / option}" for option in targets]
        status = link.call(site, {"arguments": [name, *arguments, *redirected]})
        if status == 0:
            with tempfile.TemporaryDirectory() as here:
                site.ssh.receive(there, Path(here))
                for option, path in targets.items():
                    write_output(path, Path(here, option).read_bytes().decode())
        return status
    finally:
        site.run(f"rm -rf {shlex.quote(str(there))}")
