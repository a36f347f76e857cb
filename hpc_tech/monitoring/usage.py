"""Read the samples of a run's hardware, and summarize them as means, peaks, energy and idle GPUs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from batchyard.runs import files
from batchyard.runs.folder import Attempt, Run
from batchyard.spec.durations import to_text

_IDLE_PERCENT = 5
# With fewer samples, all of them may have been taken during start-up.
_SAMPLES_TO_JUDGE = 5
_JOULES_PER_KWH = 3.6e6


class Sample(TypedDict):
    time: float
    node: str
    # Each has `gpu` (its index) and whichever of use_percent, memory_gib, power_w and energy_j the GPU reports.
    gpus: list[dict[str, float]]
    cpu_percent: NotRequired[float]
    memory_gib: NotRequired[float]


def read_samples(attempt: Attempt) -> list[list[Sample]]:
    """Return an attempt's samples, as one list for each rank that took any."""
    names = sorted(name for name in files.names_in(attempt.dir) if name.startswith("usage-"))
    return [samples for name in names if (samples := files.read_json_lines(attempt.dir / name))]


class IdleWatch:
    """Follows one rank's samples, and reports each GPU once, when it has been idle for too long."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit = limit_seconds
        self._since: dict[int, float] = {}
        self.longest: dict[int, float] = defaultdict(float)

    def add(self, sample: Sample) -> list[tuple[int, float]]:
        newly_idle = []
        for reading in sample["gpus"]:
            gpu = int(reading["gpu"])
            if reading.get("use_percent", 100) >= _IDLE_PERCENT:
                self._since.pop(gpu, None)
                continue
            seconds = sample["time"] - self._since.setdefault(gpu, sample["time"])
            if self.longest[gpu] < self._limit <= seconds:
                newly_idle.append((gpu, seconds))
            self.longest[gpu] = max(self.longest[gpu], seconds)
        return newly_idle


@dataclass
class Usage:
    metrics: dict[str, float] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    # Minutes since the start, and the mean use of the first node's GPUs, in the latest attempt.
    gpu_use: list[tuple[float, float]] = field(default_factory=list)


def usage_of(run: Run, idle_after_seconds: float) -> Usage:
    """Summarize a run's hardware use over all its attempts.

    Means are over time and devices, and peaks are those of the fullest device.
    """
    series: dict[str, list[list[tuple[float, float]]]] = defaultdict(list)
    usage, joules = Usage(), []
    for attempt in run.attempts():
        for place, samples in enumerate(read_samples(attempt)):
            host, gpus = _by_sensor(samples)
            for name, points in host.items():
                series[f"host_{name}"].append(points)
            for sensors in gpus:
                for name, points in sensors.items():
                    series[f"gpu_{name}"].append(points)
                joules += _joules(sensors)
            usage.idle += _idle_gpus(samples, idle_after_seconds)
            if place == 0:
                usage.gpu_use = list(_mean_use(samples))
    for name in ("gpu_use_percent", "gpu_power_w", "host_cpu_percent"):
        if seconds := sum(points[-1][0] - points[0][0] for points in series[name]):
            usage.metrics[name] = sum(map(_integral, series[name])) / seconds
    for name in ("gpu_memory_gib", "host_memory_gib"):
        if series[name]:
            usage.metrics[name] = max(value for points in series[name] for _, value in points)
    if joules:
        usage.metrics["gpu_energy_kwh"] = sum(joules) / _JOULES_PER_KWH
    usage.idle = list(dict.fromkeys(usage.idle))
    return usage


_Sensors = dict[str, list[tuple[float, float]]]


def _by_sensor(samples: Sequence[Sample]) -> tuple[_Sensors, list[_Sensors]]:
    host: _Sensors = defaultdict(list)
    gpus: dict[float, _Sensors] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if "memory_gib" in sample:
            host["memory_gib"].append((sample["time"], sample["memory_gib"]))
            # The first sample has no CPU figure. It only marks where the second's interval begins.
            host["cpu_percent"].append((sample["time"], sample.get("cpu_percent", 0)))
        for reading in sample["gpus"]:
            for name in reading.keys() - {"gpu"}:
                gpus[reading["gpu"]][name].append((sample["time"], reading[name]))
    return host, list(gpus.values())


def _integral(points: Sequence[tuple[float, float]]) -> float:
    """Integrate (time, value) points over time. Each value holds for the interval that ends at it."""
    return sum((time - before) * value for (before, _), (time, value) in itertools.pairwise(points))


def _joules(sensors: _Sensors) -> list[float]:
    """Return a GPU's energy as a list of one value, or an empty list if it is unknown.

    The GPU's own counter is best, since it misses nothing between samples. If that is absent, stuck or was reset, the
    power samples are integrated.
    """
    counts = [count for _, count in sensors.get("energy_j", [])]
    if counts and counts[-1] > counts[0] and counts == sorted(counts):
        return [counts[-1] - counts[0]]
    return [_integral(sensors["power_w"])] if "power_w" in sensors else []


def _idle_gpus(samples: Sequence[Sample], limit_seconds: float) -> Iterator[str]:
    watch = IdleWatch(limit_seconds)
    for sample in samples:
        watch.add(sample)
    times = [sample["time"] for sample in samples if sample["gpus"]]
    for gpu, seconds in watch.longest.items():
        if len(times) >= _SAMPLES_TO_JUDGE and seconds == times[-1] - times[0]:
            yield f"GPU {gpu} on {samples[0]['node']} was idle throughout"
        elif seconds >= limit_seconds:
            yield f"GPU {gpu} on {samples[0]['node']} was idle for {to_text(seconds)}"


def _mean_use(samples: Sequence[Sample]) -> Iterator[tuple[float, float]]:
    for sample in samples:
        if uses := [reading["use_percent"] for reading in sample["gpus"] if "use_percent" in reading]:
            yield (sample["time"] - samples[0]["time"]) / 60, sum(uses) / len(uses)
