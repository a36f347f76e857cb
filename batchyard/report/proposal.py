"""The tables of scaling and of cost, as an application for computing time asks for them."""

import dataclasses
from collections.abc import Iterator, Sequence

from batchyard.console.tables import Column
from batchyard.data_tools.inputs import SAMPLE_PREFIX
from batchyard.report import columns
from batchyard.report.entries import Entry
from batchyard.report.grids import Grid
from batchyard.report.labels import Labels, short_path
from batchyard.report.scaling import Study, rate_name
from batchyard.report.tables import Table

COSTS = ("hours", "gpu_hours", "cost", "gpu_energy_kwh", "projected_hours", "projected_gpu_hours", "projected_cost")
_SCALING_SHOWS = ("tokens_per_second_per_gpu", "mfu", "peak_memory_gib")
_IN_LAYOUT = ("resources.nodes", "resources.gpus_per_node", "resources.ranks_per_node", "deepspeed", "peft")
_STRATEGIES = {"none": "DDP", "zero": "ZeRO-", "_offload": " offload", "_": " "}
_ADAPTERS = {"lora": "LoRA", "qlora": "QLoRA"}


def scaling_grids(table: Table) -> Iterator[Grid]:
    for study in table.studies:
        entries, points = [point.entry for point in study.points], study.points
        fewest, rate = entries[0].devices, rate_name(entries[0])
        batches = [_batch(entry) for entry in entries]
        figures = [
            *([Column("batch", batches, is_number=True)] if any(batches) else []),
            *table.figures(["step_time_ms", rate], entries),
            Column("speed-up", [f"{point.speedup:.2f}" for point in points], is_number=True),
            Column("ideal", [f"{entry.devices / fewest:.2f}" for entry in entries], is_number=True),
            Column("efficiency", [f"{point.efficiency:.1%}" for point in points], is_number=True),
            *table.figures(_SCALING_SHOWS, entries),
        ]
        batch = "the same batch on more devices" if study.kind == "strong" else "the same batch on each device"
        base = f"{fewest} {device_name(entries[0]).removesuffix('s' if fewest == 1 else '')}"
        caption = [
            f"{_subject(study)}, with {batch}.",
            f"Speed-up is throughput over that on {base}, and efficiency is its share of the ideal.",
            table.about_speeds(),
        ]
        title = f"{study.kind.capitalize()} scaling" + f", {study.label}" * bool(study.label)
        yield Grid(title, _layout(entries)[:2], figures, list(map(columns.plain, caption)))


def cost_grid(table: Table) -> Grid | None:
    entries = [entry for entry in table.entries if any(name in entry.metrics for name in COSTS)]
    if not entries:
        return None
    rest = [{key: value for key, value in entry.settings.items() if key not in _IN_LAYOUT} for entry in entries]
    labels = Labels(rest, [entry.id for entry in entries])
    has_layout = all(entry.devices for entry in entries)
    lead = [column for column in labels.columns() if column.heading != "id" or not has_layout]
    lead += _layout(entries) if has_layout else []
    if len(set(zip(*(column.cells for column in lead), strict=True))) < len(entries):
        lead.append(Column("id", [columns.plain(entry.id) for entry in entries]))
    lead += table.states(entries)
    caption = ["Hours and cost are for the time that a run held its resources, failed attempts too."]
    caption = caption if has_layout else []
    if table.tokens:
        caption.append(
            f"Projections are for {table.tokens:,.0f} tokens at the measured speed, "
            "without start-up, validation or saving."
        )
    return Grid("Cost", lead, _costs(table, entries), caption + [f"{note}." for note in labels.notes])


def _costs(table: Table, entries: Sequence[Entry]) -> list[Column]:
    units, found = {entry.cost_unit for entry in table.entries if entry.cost_unit}, []
    for name in COSTS:
        heading = min(units) if name.endswith("cost") and len(units) == 1 else columns.heading(name)
        group = f"for {columns.short_count(table.tokens)} tokens" if table.tokens and "projected" in name else "spent"
        found += [dataclasses.replace(one, heading=heading, group=group) for one in table.figures([name], entries)]
    return found


def device_name(entry: Entry) -> str:
    return "GPUs" if entry.settings["resources.gpus_per_node"] else "ranks"


def _layout(entries: Sequence[Entry]) -> list[Column]:
    units = {device_name(entry) for entry in entries}
    devices = [f"{entry.devices:,}" + f" {device_name(entry)}" * (len(units) > 1) for entry in entries]
    strategies = [_strategy(entry) for entry in entries]
    return [
        Column("nodes", [f"{entry.settings['resources.nodes']:,}" for entry in entries], is_number=True),
        Column(min(units) if len(units) == 1 else "devices", devices, is_number=True),
        *([Column("strategy", strategies)] if any(strategies) else []),
    ]


def _strategy(entry: Entry) -> str:
    """Return a run's strategy, such as `ZeRO-2, LoRA`. It is empty where batchyard's keys did not choose one."""
    if not entry.has_strategy:
        return ""
    text = entry.settings["deepspeed"]
    for name, title in _STRATEGIES.items():
        text = text.replace(name, title)
    return ", ".join(filter(None, (text, _ADAPTERS.get(entry.settings["peft"]))))


def _batch(entry: Entry) -> str:
    sizes = (value for key, value in entry.settings.items() if key.endswith(".global_batch_size"))
    return next((f"{size:,}" for size in sizes if isinstance(size, int) and size > 0), "")


def _subject(study: Study) -> str:
    """Describe a study's model, strategy and hardware, for its caption."""
    entry = study.points[0].entry
    settings, parameters = entry.settings, entry.number("parameters")
    model = short_path(settings.get("model.name")) if entry.has_strategy else None
    model = model and model.removeprefix(SAMPLE_PREFIX)
    parts = [str(model or settings.get("experiment") or entry.kind)]
    parts += [f"({columns.short_count(parameters)} parameters)"] if parameters else []
    parts += [f"at {length:,} tokens a sequence"] if model and (length := settings.get("data.max_length")) else []
    parts += [f"under {strategy}"] if (strategy := _strategy(entry)) else []
    device = entry.platform.get("device") or settings.get("cluster.node.gpu")
    site = [] if settings["cluster"] == "local" else [settings["cluster"]]
    return " ".join([*parts, *(["on", ", ".join(filter(None, [*site, device]))] if site or device else [])])
