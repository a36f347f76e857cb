"""Tell whether a command is for a remote site, and suggest `stage`. Every submission imports this, so it is light."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from batchyard.console.messages import command_line, site_overrides
from batchyard.launch.compose.composer import Composer
from batchyard.launch.compose.sweep import expand
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused

_FIXED_BY_STAGING = ("offline", "staged")


def has_host(overrides: Sequence[str], composer: Composer) -> bool:
    """Tell whether the overrides name a site that is reached over ssh. Errors in them are left for planning."""
    try:
        chosen = [one for one in overrides if one.lstrip("+~").partition("=")[0] in (*composer.groups, "cluster.host")]
        trees = (composer.compose(point) for point in expand([*chosen, "sweep.rows=null", "sweep.grid=null"], composer))
        return any(keys.get(tree, "cluster.host") and keys.get(tree, "cluster.scheduler") != "local" for tree in trees)
    except Refused:
        return any(one.lstrip("+").startswith("cluster.host=") for one in overrides)


def stage_command(overrides: Sequence[str]) -> str:
    return command_line("stage", *(one for one in overrides if not one.startswith(("dry_run=", "wait=", "fresh="))))


@contextlib.contextmanager
def suggesting_stage(overrides: Sequence[str]) -> Iterator[None]:
    """Add the `stage` command to the fix of each refusal that staging would solve."""

    def with_command(problem: Problem) -> Problem:
        # On a forwarded command, drop the problem's own fix, which would have to be done on the site.
        other = "" if site_overrides() else problem.fix
        return dataclasses.replace(problem, fix=f"{other} To stage it: {stage_command(overrides)}".strip())

    try:
        yield
    except Refused as refusal:
        problems = (with_command(found) if found.check in _FIXED_BY_STAGING else found for found in refusal.problems)
        raise Refused(*problems) from None
