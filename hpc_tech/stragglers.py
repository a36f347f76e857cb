"""Find a straggler: a node that slows the others down.

Between two steps the ranks vote on whether to stop, and a slow host arrives late for that. A slow GPU does not, since
the gradient all-reduce has made the others wait already. So each device also times a small matrix product now and then.
"""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_FIRST_WINDOW, _LONGEST_WINDOW = 8, 256
_SLOW_DEVICE_FACTOR = 1.5
# A rank is late if the others wait for it this share of the time between votes, and at least this many seconds.
_LATE_SHARE, _LATE_AT_LEAST = 0.3, 0.05
_WINDOWS_IN_A_ROW = 3


class Pace(NamedTuple):
    """One rank's medians over a window of votes, in seconds."""

    node: str
    between_votes: float
    waited: float
    probe: float


def lagging(paces: Sequence[Pace]) -> set[str]:
    """Return the nodes with a rank that is far slower than the median rank of the other nodes."""
    found = set()
    for node in {pace.node for pace in paces}:
        own, others = ([pace for pace in paces if (pace.node == node) is wanted] for wanted in (True, False))
        if not others:
            continue
        lateness = statistics.median(pace.waited for pace in others) - min(pace.waited for pace in own)
        is_late = lateness > max(_LATE_AT_LEAST, _LATE_SHARE * own[0].between_votes)
        usual_probe = statistics.median(pace.probe for pace in others)
        if is_late or max(pace.probe for pace in own) > _SLOW_DEVICE_FACTOR * usual_probe:
            found.add(node)
    return found


class Stragglers:
    """Tracks the ranks' paces. Every rank must report every vote, so that all of them compare after the same one."""

    def __init__(self, gather: Callable[[Any], list[Any]], device: torch.device) -> None:
        self._gather, self._device = gather, device
        self._votes: list[tuple[float, float]] = []
        self._found: list[set[str]] = []

    def after_vote(self, waited: float) -> list[str]:
        """Record how long this rank waited at a vote, and return the nodes that lagged in each of the last windows."""
        self._votes.append((time.monotonic(), waited))
        if len(self._votes) >= min(_FIRST_WINDOW << len(self._found) // _WINDOWS_IN_A_ROW, _LONGEST_WINDOW):
            times, waits = zip(*self._votes, strict=True)
            between = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
            pace = Pace(os.environ.get("SLURMD_NODENAME", ""), between, statistics.median(waits), self._probe())
            self._found.append(lagging(self._gather(pace)))
            self._votes.clear()
        last = self._found[-_WINDOWS_IN_A_ROW:]
        return sorted(set.intersection(*last)) if len(last) == _WINDOWS_IN_A_ROW else []

    def _probe(self) -> float:
        on_gpu = self._device.type == "cuda"
        size, dtype = (2048, torch.float16) if on_gpu else (256, torch.float32)
        matrix, seconds = torch.full((size, size), 1 / size, dtype=dtype, device=self._device), []
        for _ in range(5):
            began = time.perf_counter()
            for _ in range(50 if on_gpu else 2):
                product = matrix @ matrix
            # This waits for the device.
            product[0, 0].item()
            seconds.append(time.perf_counter() - began)
        return min(seconds)
