"""What `score` and `compare` have in common."""

import argparse
from collections.abc import Sequence
from typing import Any

from batchyard.console.messages import print_table
from batchyard.evaluation.checks import check_metrics_installed
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.metrics import TRANSLATION_METRICS

_METRICS = tuple(TRANSLATION_METRICS)
_SIGNIFICANT = 0.05


def add_metrics_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--metrics", metavar="A,B", help=f"`all`, or some of {', '.join(_METRICS)} (default: {default})"
    )


def chosen_metrics(given: str | None, default: Sequence[str]) -> list[str]:
    names = [name.strip() for name in given.strip("[]").lower().split(",")] if given else default
    metrics = list(dict.fromkeys(_METRICS if names == ["all"] else names))
    unknown = [name for name in metrics if name not in _METRICS]
    problems = [Problem("--metrics", name, "no such metric", nearest(name, _METRICS)) for name in unknown]
    if problems := problems or list(check_metrics_installed(metrics)):
        raise Refused(*problems)
    return metrics


def columns(scores: dict[str, Any], metric: str) -> dict[str, str]:
    """One metric's cells in a table, by their headings."""
    low, high = scores[f"{metric}_low"], scores[f"{metric}_high"]
    cells = {"METRIC": metric, "SCORE": f"{scores[metric]:.2f}", "95% INTERVAL": f"{low:.2f} to {high:.2f}"}
    if p := scores.get(f"{metric}_p"):
        cells["BASELINE"] = f"{scores[f'{metric}_baseline']:.2f}"
        cells["DIFFERENCE"] = f"{scores[f'{metric}_difference']:+.2f}"
        cells["P"] = f"{p:.3f}{'*' if p < _SIGNIFICANT else ''}"
    return cells


def print_rows(rows: Sequence[dict[str, str]]) -> None:
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    if "P" in rows[0]:
        print(f"P is from paired bootstrap resampling, and * marks one below {_SIGNIFICANT}.")


def print_scores(scores: dict[str, Any], metrics: Sequence[str]) -> None:
    print_rows([columns(scores, name) | {"SIGNATURE": scores[f"{name}_signature"]} for name in metrics])
