"""Give an attempt's ranks a few minutes to start and to connect, and name those that do not."""

import math
import time

from batchyard.runs.outcome import Outcome
from batchyard.runs.roll_call import Mark, RollCall, Stage
from batchyard.slurm import this_job
from batchyard.spec.durations import to_seconds, to_text
from batchyard.spec.spec import PlannedSpec

_MOST_NAMED = 4
_LONGEST_PAUSE_SECONDS = 60
_LONGER = "If they only need longer, raise recovery.connect_limit"
_NETWORK = "Check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and MASTER_ADDR; env.NCCL_DEBUG=INFO logs more"
_FAILINGS = {
    Stage.ABSENT: ("did not start", _LONGER),
    Stage.STARTED: ("did not begin to connect", _LONGER),
    Stage.CONNECTING: ("did not reach rank 0", _NETWORK),
    Stage.REACHED_FIRST_RANK: ("could not exchange data", _NETWORK),
}


class ConnectionWatch:
    """Notices ranks that fall behind the others in starting or connecting.

    The clock starts when the first rank starts, and again when the first begins to connect. Some actions never connect.
    """

    def __init__(self, roll_call: RollCall, spec: PlannedSpec, *, on_slurm: bool) -> None:
        self._roll_call, self._ranks, self._on_slurm = roll_call, spec.placement.ranks, on_slurm
        self._limit = to_seconds(spec.recovery.connect_limit)
        self._goal, self._since = Stage.ABSENT, time.monotonic()
        self._next_look = math.inf if self._ranks == 1 else 0.0

    def fault(self) -> Outcome | None:
        """Return a fault that names the ranks furthest behind, once `recovery.connect_limit` has passed."""
        if (now := time.monotonic()) < self._next_look:
            return None
        found = self._roll_call.marks()
        marks = [found.get(rank, Mark(Stage.ABSENT, "")) for rank in range(self._ranks)]
        last, first = min(marks).stage, max(marks).stage
        goal = Stage.CONNECTED if first > Stage.STARTED else first
        if goal != self._goal:
            self._goal, self._since = goal, now
        if last == Stage.CONNECTED:
            self._next_look = math.inf
        elif last == goal:
            # No rank is behind. They may connect hours from now or never, so list their marks ever more rarely.
            self._next_look = now + min((now - self._since) / 10, _LONGEST_PAUSE_SECONDS)
        if last == goal or now - self._since < self._limit:
            return None
        ranks = [rank for rank, mark in enumerate(marks) if mark.stage == last]
        nodes = {marks[rank].node for rank in ranks} - {""}
        if last == Stage.ABSENT and self._on_slurm:
            nodes = set(this_job.nodes()) - {mark.node for mark in marks}
        who = f"{'ranks' if len(ranks) > 1 else 'rank'} {_listed(list(map(str, ranks)))}"
        who += f" on {_listed(sorted(nodes))}" if nodes else ""
        failing, fix = _FAILINGS[last]
        node = nodes.pop() if len(nodes) == 1 else None
        return Outcome("fault", f"{who} {failing} within {to_text(self._limit)}. {fix}", node=node, is_unconnected=True)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
