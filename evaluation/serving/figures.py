"""Compute throughput and latencies from timed replies."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Reply:
    """The timings of one request, or the error that it failed with."""

    seconds: float
    # When each piece of text came, in seconds after the request.
    arrivals: list[float] = field(default_factory=list)
    # The server's count of the reply's tokens, or None if it gives none.
    reported_tokens: int | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        return len(self.arrivals) if self.reported_tokens is None else self.reported_tokens


@dataclass(frozen=True)
class Round:
    """The replies to one pass over the prompts at one concurrency."""

    concurrency: int
    seconds: float
    replies: list[Reply]

    @property
    def answered(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.error is None]

    @property
    def errors(self) -> list[str]:
        return [reply.error for reply in self.replies if reply.error is not None]

    @property
    def tokens_per_second(self) -> float:
        """Output tokens per second of the round's whole time. A failed request adds its time but no tokens."""
        return sum(reply.tokens for reply in self.answered) / self.seconds


def figures_of(repeats: Sequence[Round]) -> dict[str, Any]:
    """Summarize the rounds of one concurrency. Rates are means over them, and percentiles cover all their replies."""
    rates, answered = [each.tokens_per_second for each in repeats], [r for each in repeats for r in each.answered]
    figures = {
        "concurrency": repeats[0].concurrency,
        "output_tokens_per_second": statistics.fmean(rates),
        **({"output_tokens_per_second_std": statistics.stdev(rates)} if len(rates) > 1 else {}),
        "requests_per_second": statistics.fmean(len(each.answered) / each.seconds for each in repeats),
        "requests": sum(len(each.replies) for each in repeats),
        "failed_requests": sum(len(each.errors) for each in repeats),
        "output_tokens": sum(reply.tokens for reply in answered),
    }
    streams = [(reply.arrivals, reply.tokens) for reply in answered if reply.arrivals]
    latencies = {
        "ttft": [times[0] for times, _ in streams],
        "itl": [later - earlier for times, _ in streams for earlier, later in itertools.pairwise(times)],
        "tpot": [(times[-1] - times[0]) / (tokens - 1) for times, tokens in streams if min(len(times), tokens) > 1],
        "latency": [reply.seconds for reply in answered],
    }
    for name, seconds in latencies.items():
        if seconds:
            cuts = statistics.quantiles(seconds if len(seconds) > 1 else seconds * 2, n=100, method="inclusive")
            figures |= {f"{name}_ms_p{percent}": 1000 * cuts[percent - 1] for percent in _PERCENTILES}
    return figures


def summary_of(rounds: Sequence[Round]) -> dict[str, Any]:
    """Return the figures of the fastest concurrency, with those of every concurrency under `sets`."""
    sets = [
        {"name": f"concurrency {level}", **figures_of([each for each in rounds if each.concurrency == level])}
        for level in sorted({each.concurrency for each in rounds})
    ]
    best = max(sets, key=lambda figures: figures["output_tokens_per_second"])
    return {name: value for name, value in best.items() if name != "name"} | {
        "failed_requests_in_all": sum(len(each.errors) for each in rounds),
        "sets": sets,
    }
