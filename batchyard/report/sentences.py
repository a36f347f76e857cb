"""The translations that are worth reading: the worst, and those that changed most."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

from batchyard.console.tables import Column
from batchyard.report.columns import plain
from batchyard.report.grids import Grid
from batchyard.report.scored_on import aligned
from batchyard.report.systems import Comparison, System
from batchyard.spec.metrics import metric_of

_SENTENCES, _SYSTEMS = 5, 3
Rows = list[dict[str, Any]]


def sentence_grids(comparison: Comparison) -> Iterator[Grid]:
    for digest, title in comparison.sets.items():
        systems = _chosen(comparison, digest)
        parts = [part for system in systems if (part := system.on(digest))]
        found = {comparison.label(system): rows for system, rows in zip(systems, aligned(*parts), strict=True) if rows}
        if not found:
            continue
        (best, ours), *others = found.items()
        seeds = ["Of a mean, the first run is shown."] if any(len(part.runs) > 1 for part in parts) else []
        if not importlib.util.find_spec("sacrebleu"):
            caption = ["With batchyard's extra `score` installed, the worst and the most changed are shown."]
            yield _grid(f"First translations, {title}", found, range(len(ours))[:_SENTENCES], caption + seeds)
            continue
        quality = _sentence_chrf(ours, [row["reference"] for row in ours])
        worst = sorted(quality, key=quality.__getitem__)[:_SENTENCES]
        yield _grid(f"Worst translations, {title}", found, worst, [f"By the sentence's chrF for {best}.", *seeds])
        if others:
            other, theirs = others[-1]
            alike = _sentence_chrf(ours, [row["hypothesis"] for row in theirs])
            changed = [n for n in alike if ours[n]["hypothesis"] != theirs[n]["hypothesis"] and n not in worst]
            if changed := sorted(changed, key=alike.__getitem__)[:_SENTENCES]:
                caption = [f"Of the rest, by the chrF between {best} and {other}.", *seeds]
                yield _grid(f"Most changed translations, {title}", found, changed, caption)


def _chosen(comparison: Comparison, digest: str) -> list[System]:
    """Return the best systems on a test set, followed by the baseline."""
    sides = {system: part.side for system in comparison.systems if (part := system.on(digest))}
    baselines = [system for system, side in sides.items() if system is comparison.baseline or side == "baseline"]

    def merit(system: System) -> list[float]:
        values = ((metric_of(name).sign, system.value(digest, name)) for name in comparison.metrics)
        return [float("-inf") if value is None else sign * value for sign, value in values]

    ranked = sorted((system for system in sides if system not in baselines), key=merit, reverse=True)
    return ranked[: _SYSTEMS - len(baselines[:1])] + baselines[:1]


def _sentence_chrf(rows: Rows, others: Sequence[str]) -> dict[int, float]:
    from sacrebleu import CHRF

    chrf, pairs = CHRF(), enumerate(zip(rows, others, strict=True))
    return {n: chrf.sentence_score(row["hypothesis"], [other]).score for n, (row, other) in pairs}


def _grid(title: str, found: dict[str, Rows], places: Sequence[int], caption: list[str]) -> Grid:
    first = next(iter(found.values()))
    given = [Column(side, [plain(first[n][side]) for n in places]) for side in ("source", "reference")]
    outputs = [Column(label, [plain(rows[n]["hypothesis"]) for n in places]) for label, rows in found.items()]
    return Grid(title, [Column("line", [str(n + 1) for n in places], is_number=True), *given], outputs, caption)
