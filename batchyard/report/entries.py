"""What a report knows of one run or one engine's log."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import Any

from batchyard.hpc_tech.billing import allocation_cost
from batchyard.hpc_tech.monitoring.usage import usage_of
from batchyard.report import cost
from batchyard.report.scored_on import Scored, scored_on, scored_sets
from batchyard.report.settings import name_of_model, settings_of, with_training
from batchyard.runs import engine_logs, files, rates
from batchyard.runs.folder import Run
from batchyard.runs.out_of_memory import is_out_of_memory
from batchyard.spec.actions import TableSpec
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import Refused
from batchyard.spec.storage import load_spec


@dataclass
class Entry:
    """One row of a report: a run, an engine's log, or the mean of several runs."""

    id: str
    state: str
    reason: str = ""
    # Entries of one kind are compared in one table.
    kind: str = "logs"
    table: TableSpec | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    # The logged steps. A run's are read from its file at each pass, as there may be millions.
    steps: Iterable[dict[str, Any]] = ()
    # The metrics of each test set or concurrency, with its `name`.
    sets: list[dict[str, Any]] = field(default_factory=list)
    # The figures on each test set, if the action scores a model.
    scored: list[Scored] = field(default_factory=list)
    gpu_use: list[tuple[float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The devices, versions and code that it ran on.
    platform: dict[str, str] = field(default_factory=dict)
    # The number of GPUs, or of ranks where there are none. It is 0 for a log, which does not tell.
    devices: int = 0
    # The fingerprints of its input files, whose content may change under one name.
    content: str = ""
    # Gives an engine's sustained speed as a share of its mean speed. A mean of rates underweights the slow steps.
    sustained_share: Callable[[], float] = lambda: 1.0
    cost_unit: str | None = None
    cost_per_hour: float = 0.0
    # Gives a digest of what it was scored on. That reads the whole test set, and most reports do not ask.
    test_set: Callable[[], str | None] = lambda: None
    # The values that define its loss, where that is the action's own.
    loss_settings: dict[str, Any] = field(default_factory=dict)
    run: Run | None = None
    # Whether the keys `deepspeed` and `peft` say how it ran.
    has_strategy: bool = False
    # For a mean, the entries that were averaged.
    members: list["Entry"] = field(default_factory=list)

    @property
    def runs(self) -> list["Entry"]:
        return self.members or [self]

    def number(self, name: str) -> float | None:
        """Return a metric's value, or None unless it is a finite number."""
        return rates.finite(self.metrics.get(name))

    def throughput(self, unit: str) -> float:
        """Return the `unit` per second of all devices together, or 0 where that is not known."""
        return self.number(f"{unit}_per_second") or (self.number(f"{unit}_per_second_per_gpu") or 0) * self.devices


def read_log(path: Path, skip: int | None = None) -> Entry:
    """Read a Primus, Megatron or TorchTitan log as an entry, leaving the first `skip` steps out of its speeds."""
    if not (steps := engine_logs.read_steps(path)):
        return Entry(str(path), "no steps", "no line is a training step of Primus, Megatron or TorchTitan")
    entry = Entry(str(path), "log", steps=steps, metrics={"steps": steps[-1]["step"]})
    warm_up, first = engine_logs.WARM_UP_STEPS, steps[0]["step"]
    _measure(entry, lambda: steps, warm_up if skip is None else skip, ranks=1)
    if skip is None and len(steps) > warm_up and first > warm_up:
        entry.notes.append(f"it starts at step {first}; if it was resumed there, leave out the warm-up with --skip")
    return entry


def read_run(run: Run, state: str, reason: str | None = None, skip: int | None = None) -> Entry:
    """Read a run's folder as an entry, wherever it lies now. The first `skip` steps are left out of its speeds."""
    has_failed, reason = state == "failed", reason or ""
    state = "out of memory" if has_failed and is_out_of_memory(reason) else state
    try:
        spec = load_spec(run.spec_file)
    except Refused as refusal:
        return Entry(run.id, state, reason, kind="unreadable", notes=[str(refusal)])
    placement, usage = spec.placement, usage_of(run, to_seconds(spec.monitoring.idle_after))
    result, table = run.metrics(), spec.action.table
    sets = result["sets"] if isinstance(result.get("sets"), list) else []
    own = {name: value for name, value in result.items() if not isinstance(value, dict | list)}
    read_in = [getattr(section, key) for section in spec.own_sections for key in section.READ_INTO.values()]
    entry = Entry(
        run.id,
        state,
        reason,
        kind=(table and table.name) or spec.action.name,
        table=table,
        settings=settings_of(spec, run),
        metrics=usage.metrics | cost.spent(run, spec) | own,
        steps=files.JsonLines(run.metrics_file),
        sets=[part for part in sets if isinstance(part, dict) and "name" in part],
        gpu_use=usage.gpu_use,
        notes=usage.idle,
        platform=_platform(run),
        devices=placement.nodes * (placement.gpus_per_node or placement.ranks_per_node),
        content=json.dumps([spec.fingerprints, read_in], sort_keys=True),
        test_set=lambda: scored_on(run, spec),
        loss_settings=spec.loss_settings,
        run=run,
        has_strategy=not spec.action.ignores("deepspeed") and "model" in spec.action.reads,
    )
    if spec.action.scores:
        entry.settings = with_training(entry.settings, run.root)
        baseline = own.get("baseline") or entry.settings.get("trained.model.name")
        if run.is_completed():
            entry.scored = scored_sets(run, spec, entry.sets or [own], baseline and name_of_model(baseline, run.root))
    if spec.cluster.scheduler != "local":
        entry.cost_unit = spec.cluster.billing.unit
        entry.cost_per_hour = allocation_cost(spec.cluster, placement, 3600)
    if skip is None and run.is_completed():
        entry.sustained_share = lambda: _sustained_share(_after(entry.steps, None))
    # A run that died would otherwise stand in a comparison with the speed of its first steps.
    elif not has_failed:
        _measure(entry, lambda: rates.steps_on(run, placement.ranks), skip, placement.ranks)
    return entry


def _measure(entry: Entry, steps: Callable[[], Iterable[dict[str, Any]]], skip: int | None, ranks: int) -> None:
    """Replace the entry's speeds by those of the steps after `skip`, or else after the warm-up."""
    last: dict[str, Any] = {}

    def noted() -> Iterator[dict[str, Any]]:
        for row in steps():
            last.update(row)
            yield row

    measured = rates.rates_of(_after(noted(), skip), ranks)
    if "loss" in last:
        entry.metrics.setdefault("loss", last["loss"])
    if not (measured or (last and rates.rates_of(steps()))):
        return
    if "tflops_per_gpu" in measured and (peak := entry.number("peak_tflops")):
        measured["mfu"] = measured["tflops_per_gpu"] / peak
    entry.metrics = {name: value for name, value in entry.metrics.items() if name not in rates.SPEEDS} | measured
    entry.sustained_share = lambda: _sustained_share(_after(steps(), skip))
    if not measured and skip is not None:
        entry.notes.append(f"it has no steps after step {skip}, and so no speed; lower --skip")


def _after(steps: Iterable[dict[str, Any]], skip: int | None) -> Iterator[dict[str, Any]]:
    """Return the steps after step `skip`, or with None those after the warm-up."""
    if skip is None:
        return (row for row in steps if not row.get("warm_up", row["step"] == 1))
    return (row for row in steps if row["step"] > skip)


def _sustained_share(steps: Iterable[dict[str, Any]]) -> float:
    speeds = [speed for speed in rates.column(steps, "tokens_per_second_per_gpu") if speed > 0]
    return harmonic_mean(speeds) / fmean(speeds) if len(set(speeds)) > 1 else 1.0


def _platform(run: Run) -> dict[str, str]:
    """Return the devices, package versions and code of the latest attempt that started."""
    attempt = next((attempt for attempt in reversed(run.attempts()) if attempt.has_started()), None)
    if attempt is None:
        return {}
    names = sorted({device["device"] for device in attempt.read("devices") or []})
    claim, versions = attempt.claim(), (attempt.read("started") or {}).get("versions", {})
    software = {f"{name} version": version for name, version in versions.items()}
    return {"device": ", ".join(names), **software, "code": claim["code"] if claim else ""}
