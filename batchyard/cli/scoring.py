"""The options and tables that `score` and `compare` share."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from batchyard.console.tables import print_table
from batchyard.evaluation.checks import check_metrics_installed
from batchyard.evaluation.judges import OutsideRuns
from batchyard.hpc_tech.side_environments import is_ready
from batchyard.models import comet_checkpoints
from batchyard.models.metric_inputs import check_functions
from batchyard.spec.errors import Problem, Refused, RunError
from batchyard.spec.metrics import (
    LEARNED_METRICS,
    METRICS,
    TRANSLATION_METRICS,
    checkpoint_name,
    is_function,
    metric_of,
    why_no_metric,
)
from batchyard.spec.spec import PlannedSpec

# What `--metrics all` means: the metrics that need nothing but references.
BY_REFERENCES = [name for name, metric in METRICS.items() if metric.needs == "references" and not metric.checkpoint]
_SIGNIFICANT = 0.05


def add_metrics_options(parser: argparse.ArgumentParser, default: str) -> None:
    choices = f"some of {', '.join(TRANSLATION_METRICS)} and your module:function"
    of_all = f"`all` is {BY_REFERENCES[0]} to {BY_REFERENCES[-1]}"
    parser.add_argument("--metrics", metavar="A,B", help=f"{choices}; {of_all} (default: {default})")
    parser.add_argument(
        "--metric-model",
        action="append",
        default=[],
        metavar="[METRIC=]CHECKPOINT",
        help=f"another checkpoint for {', '.join(LEARNED_METRICS)}: a Hub id, a folder or a .ckpt file",
    )


def chosen_metrics(given: str | None, default: Sequence[str]) -> list[str]:
    names = [name.strip() for name in given.strip("[]").split(",")] if given else default
    names = [name if is_function(name) else name.lower() for name in names]
    metrics = list(dict.fromkeys(one for name in names for one in (BY_REFERENCES if name == "all" else [name])))
    problems = [Problem("--metrics", name, "no such metric", fix) for name in metrics if (fix := why_no_metric(name))]
    if problems := problems or [*check_metrics_installed(metrics), *check_functions(metrics, "--metrics")]:
        raise Refused(*(dataclasses.replace(problem, check="") for problem in problems))
    return metrics


def chosen_judges(given: Sequence[str], metrics: Sequence[str], run: PlannedSpec | None = None) -> OutsideRuns:
    """Choose each learned metric's checkpoint: the one that is given, else that of the run, else the usual one."""
    learned, named = [name for name in metrics if name in LEARNED_METRICS], {}
    for item in given:
        metric, _, checkpoint = item.partition("=")
        if metric not in LEARNED_METRICS and len(learned) == 1:
            metric, checkpoint = learned[0], item
        if metric not in learned or not checkpoint:
            fix = f"Write it as {learned[0]}=CHECKPOINT." if learned else "Add --metrics comet."
            raise Refused(Problem("--metric-model", item, "names none of the metrics that are asked for", fix))
        named[metric] = checkpoint
    models = (run.metric_models if run else {}) | named
    versions = {name: version for name, version in (run.fingerprints if run else {}).items() if name not in named}
    with as_a_command():
        for metric in learned:
            found = comet_checkpoints.find(metric, checkpoint_name(metric, models), versions.get(metric), online=True)
            comet_checkpoints.require_files(found, online=True)
    is_usable = run and is_ready(run, "comet") and not run.cluster.software.container.image
    return OutsideRuns(models, versions, run.environments if run and is_usable else {})


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """Turn what a metric fails with into a refusal that names the command's options."""
    try:
        yield
    except RunError as error:
        raise Refused(Problem("", None, str(error))) from None
    except Refused as refusal:
        problems = [dataclasses.replace(problem, check="") for problem in refusal.problems]
        keys = ["--metric-model" if one.key.startswith("metric_models.") else one.key for one in problems]
        raise Refused(*(dataclasses.replace(one, key=key) for one, key in zip(problems, keys, strict=True))) from None


def columns(scores: dict[str, Any], metric: str) -> dict[str, str]:
    """Return one metric's cells in a table, by their headings."""
    low, high, form = scores[f"{metric}_low"], scores[f"{metric}_high"], f".{metric_of(metric).digits}f"
    cells = {"METRIC": metric, "SCORE": f"{scores[metric]:{form}}", "95% INTERVAL": f"{low:{form}} to {high:{form}}"}
    if p := scores.get(f"{metric}_p"):
        cells["BASELINE"] = f"{scores[f'{metric}_baseline']:{form}}"
        cells["DIFFERENCE"] = f"{scores[f'{metric}_difference']:+{form}}"
        cells["P"] = f"{p:.3f}{'*' if p < _SIGNIFICANT else ''}"
    return cells


def print_rows(rows: Sequence[dict[str, str]]) -> None:
    print_table([list(row.values()) for row in rows], list(rows[0]))
    if "P" in rows[0]:
        print(f"P is from paired bootstrap resampling, and * marks one below {_SIGNIFICANT}.")
