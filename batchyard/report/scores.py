"""The table for a paper: systems in rows, and test sets in columns."""

from collections import defaultdict
from collections.abc import Iterator

from batchyard.console.tables import Column
from batchyard.report.columns import plain
from batchyard.report.grids import BETTER, WORSE, Grid
from batchyard.report.scored_on import Scored
from batchyard.report.significance import LEVEL, Test, paired_test
from batchyard.report.systems import Comparison, System
from batchyard.report.tables import Table
from batchyard.runs.rates import finite
from batchyard.spec.metrics import CAVEATS, metric_of

Cell = tuple[System, str, str]
_ABSENT = "–"


def scores_grid(table: Table, *, tests_anew: bool) -> Grid:
    """Lay out a table's comparison. Without `tests_anew`, only the tests that the runs made themselves are marked."""
    comparison = table.comparison
    assert comparison
    tests = {
        (system, *cell): paired_test(comparison, system, *cell, table.resample if tests_anew else None)
        for system in comparison.systems
        for cell in system.scores
        if system is not comparison.baseline and system.value(*cell) is not None
    }
    figures = [
        _column(comparison, digest, metric, table.heading(metric), tests)
        for digest in comparison.sets
        for metric in comparison.metrics
        if any((digest, metric) in system.scores for system in comparison.systems)
    ]
    caption = [
        *_caption_means(table, comparison),
        *_caption_tests(table, comparison, tests, figures),
        *_caption_caveats(comparison),
        *(f"{note}." for note in comparison.labels.notes),
        *_caption_signatures(table, comparison),
    ]
    return Grid("Scores", comparison.labels.columns("system"), figures, list(map(plain, caption)))


def _column(comparison: Comparison, digest: str, metric: str, title: str, tests: dict[Cell, Test | None]) -> Column:
    everywhere = [abs(system.value(own, metric) or 0) for system in comparison.systems for own in comparison.sets]
    decimals = 3 if max(everywhere) <= 1 else 2 if max(everywhere) < 10 else 1
    sign, cells, ranked = metric_of(metric).sign, [], {}
    for place, system in enumerate(comparison.systems):
        part = system.scores.get((digest, metric))
        if part is None or (value := system.value(digest, metric)) is None:
            cells.append(plain(part.metrics[metric]) if part else _ABSENT)
            continue
        spread, test = finite(part.metrics.get(f"{metric}_std")), tests.get((system, digest, metric))
        mark = "" if not test or test.p >= LEVEL else BETTER if sign * test.difference > 0 else WORSE
        cells.append(f"{value:.{decimals}f}" + ("" if spread is None else f" ± {spread:.{decimals}f}") + mark)
        # Scores that read the same are equally good.
        ranked[place] = sign * round(value, decimals)
    is_ranked = len(set(ranked.values())) > 1 and _is_comparable(comparison, digest, metric)
    best = frozenset(place for place in ranked if is_ranked and ranked[place] == max(ranked.values()))
    heading = plain(title) + " ↓" * (sign < 0)
    return Column(heading, cells, is_number=True, group=comparison.sets[digest], best=best)


def _parts(comparison: Comparison, digest: str, metric: str) -> list[Scored]:
    return [system.scores[digest, metric] for system in comparison.systems if (digest, metric) in system.scores]


def _is_comparable(comparison: Comparison, digest: str, metric: str) -> bool:
    """Tell whether all systems were measured alike. A mean over tokens depends on the tokenizer."""
    names = (f"{metric}_signature", metric_of(metric).tokens or "")
    return len({repr([part.metrics.get(name) for name in names]) for part in _parts(comparison, digest, metric)}) == 1


def _caption_means(table: Table, comparison: Comparison) -> Iterator[str]:
    counts = {system: {len(entry.runs) for entry in system.entries} for system in comparison.systems}
    if (most := max(map(max, counts.values()))) == 1:
        return
    yield f"Mean ± standard deviation of {most} runs that differ in {', '.join(table.mean_over)}."
    for system, own in counts.items():
        if min(own) < most and ((system.is_trained and system is not comparison.baseline) or max(own) > 1):
            yield f"{comparison.label(system)} has {' or '.join(map(str, sorted(own)))}."


def _caption_tests(
    table: Table, comparison: Comparison, tests: dict[Cell, Test | None], figures: list[Column]
) -> Iterator[str]:
    if not (tested := {metric for (_, _, metric), test in tests.items() if test}):
        return
    against = comparison.label(comparison.baseline) if comparison.baseline else "its baseline"
    worse = f", {WORSE} worse" * any(cell.endswith(WORSE) for column in figures for cell in column.cells)
    each = " in every run" * bool(table.mean_over)
    yield f"{BETTER} better{worse} than {against}{each} (p < {LEVEL}, paired bootstrap resampling)."
    if untested := [table.heading(metric) for metric in comparison.metrics if metric not in tested]:
        yield f"Not tested: {', '.join(untested)}."
    others = dict.fromkeys(system for (system, _, metric), test in tests.items() if not test and metric in tested)
    own = (system for system in others if all(part.side != "baseline" for part in system.scores.values()))
    if names := list(map(comparison.label, own)):
        yield f"Not tested on every set: {'; '.join(names)}."


def _caption_caveats(comparison: Comparison) -> Iterator[str]:
    for name, title in CAVEATS.items():
        found = {}
        for system in comparison.systems:
            parts = [part for digest in comparison.sets if (part := system.on(digest)) and name in part.metrics]
            counts = [part.metrics[name] for part in parts]
            if None in counts or any(counts):
                # A mean has the highest count of its runs.
                most = "up to " * any(len(part.runs) > 1 for part in parts)
                found[comparison.label(system)] = "unknown" if None in counts else f"{most}{sum(counts):,}"
        if len(found) == len(comparison.systems) > 1 and len(alike := set(found.values())) == 1:
            found = {"each system": alike.pop()}
        if found:
            yield f"Test examples {title}: {'; '.join(f'{count} for {label}' for label, count in found.items())}."


def _caption_signatures(table: Table, comparison: Comparison) -> Iterator[str]:
    for metric in comparison.metrics:
        sets = defaultdict(list)
        for digest, title in comparison.sets.items():
            parts = _parts(comparison, digest, metric)
            for signature in dict.fromkeys(part.metrics.get(f"{metric}_signature") for part in parts):
                sets[signature].append(title)
            if parts and not _is_comparable(comparison, digest, metric):
                yield f"{table.heading(metric)} on {title} was not measured alike for all systems, and is not ranked."
        for signature, titles in sets.items():
            where = f" on {', '.join(titles)}" if len(sets) > 1 else ""
            yield from [f"{table.heading(metric)}{where}: {signature}."] if signature else ()
