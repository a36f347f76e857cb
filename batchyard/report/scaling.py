"""Find the runs that differ only in their number of devices, and say how well they scale."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from statistics import fmean

from batchyard.report.entries import Entry
from batchyard.report.labels import Labels

_LAYOUT = ("resources.nodes", "resources.gpus_per_node", "resources.ranks_per_node")


@dataclass(frozen=True)
class Measured:
    """One run of a scaling study."""

    entry: Entry
    # Both are relative to the study's run on the fewest devices.
    speedup: float
    efficiency: float


@dataclass(frozen=True)
class Study:
    """Runs that differ only in their number of devices."""

    # Strong: the same batch on more devices. Weak: the same batch on each device.
    kind: str
    # From the fewest devices to the most.
    points: list[Measured]
    # The settings in which it differs from the other studies of its kind.
    label: str = ""


def add_scaling(entries: Sequence[Entry]) -> list[Study]:
    """Find the scaling studies among entries, and add `speedup` and `efficiency` to their runs' metrics."""
    timed = [entry for entry in entries if entry.state == "completed" and entry.devices and _rate(entry)]
    studies = []
    for kind in ("strong", "weak") if len({entry.devices for entry in timed}) > 1 else ():
        groups = defaultdict(list)
        for entry in timed:
            groups[_study_key(entry, entry.devices if kind == "weak" else 1)].append(entry)
        for group in groups.values():
            group.sort(key=lambda entry: entry.devices)
            # In a grid of layouts and batches a run has both kinds of neighbour, and keeps its first figures.
            if any(entry.devices > group[0].devices and "speedup" not in entry.metrics for entry in group):
                studies.append(_study(kind, group))
    return [_labelled(study, [other for other in studies if other.kind == study.kind]) for study in studies]


def _labelled(study: Study, alike: list[Study]) -> Study:
    firsts = [one.points[0].entry for one in alike]
    labels = Labels([entry.settings for entry in firsts], [entry.id for entry in firsts])
    return replace(study, label=labels.of(alike.index(study))) if len(alike) > 1 else study


def _study(kind: str, group: list[Entry]) -> Study:
    fewest, points = group[0].devices, []
    base = fmean(_rate(entry) for entry in group if entry.devices == fewest)
    for entry in group:
        speedup = _rate(entry) / base
        points.append(Measured(entry, speedup, speedup * fewest / entry.devices))
        entry.metrics = {"scaling": kind, "speedup": speedup, "efficiency": points[-1].efficiency} | entry.metrics
    if len({entry.platform.get("code") for entry in group}) > 1:
        group[-1].notes.append("the points of its scaling study ran different code")
    return Study(kind, points)


def rate_name(entry: Entry) -> str:
    """Return the name of an entry's throughput metric: tokens per second, or else its action's first rate."""
    own = (*(entry.table.columns if entry.table else ()), *entry.metrics)
    rates = (name.removesuffix("_per_gpu") for name in own if name.removesuffix("_per_gpu").endswith("_per_second"))
    return "tokens_per_second" if entry.throughput("tokens") else next(rates, "")


def _rate(entry: Entry) -> float:
    return entry.throughput(rate_name(entry).removesuffix("_per_second"))


def _study_key(entry: Entry, batch_shared_by: int) -> str:
    """Return a text that is equal for the runs of one study. Batch sizes are divided by `batch_shared_by`."""
    settings = {key: value for key, value in entry.settings.items() if key not in (*_LAYOUT, "name")}
    for key, value in settings.items():
        if key.endswith(".global_batch_size") and isinstance(value, int) and value > 0:
            settings[key] = Fraction(value, batch_shared_by)
    # An engine's batch may be set in its config, or follow its devices.
    step_tokens = Fraction(entry.number("tokens_per_step") or 0) / batch_shared_by
    has_gpus = bool(entry.settings["resources.gpus_per_node"])
    return repr((sorted(settings.items()), entry.content, step_tokens, has_gpus, entry.platform.get("device")))
