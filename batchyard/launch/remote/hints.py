"""Tell whether a command is for a remote site, and suggest `stage`. Every submission imports this, so it is light."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from batchyard.console.messages import command_line, site_words
from batchyard.launch.compose.composer import Composer
from batchyard.launch.compose.sweep import expand
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused

_MENDED_BY_STAGING = ("offline", "staged")


def has_host(words: Sequence[str], composer: Composer) -> bool:
    """Tell whether the overrides name a site that is reached over ssh. Errors in them are left for planning."""
    try:
        chosen = [word for word in words if word.lstrip("+~").partition("=")[0] in (*composer.groups, "cluster.host")]
        trees = (composer.compose(point) for point in expand([*chosen, "sweep.rows=null", "sweep.grid=null"], composer))
        return any(keys.get(tree, "cluster.host") and keys.get(tree, "cluster.scheduler") != "local" for tree in trees)
    except Refused:
        return any(word.lstrip("+").startswith("cluster.host=") for word in words)


def stage_command(words: Sequence[str]) -> str:
    return command_line("stage", *(word for word in words if not word.startswith(("dry_run=", "wait=", "fresh="))))


@contextlib.contextmanager
def suggesting_stage(words: Sequence[str]) -> Iterator[None]:
    def with_command(problem: Problem) -> Problem:
        # On a forwarded command, drop the problem's own fix, which would have to be done on the site.
        other = "" if site_words() else problem.fix
        return dataclasses.replace(problem, fix=f"{other} To stage it: {stage_command(words)}".strip())

    try:
        yield
    except Refused as refusal:
        mended = (with_command(found) if found.check in _MENDED_BY_STAGING else found for found in refusal.problems)
        raise Refused(*mended) from None
