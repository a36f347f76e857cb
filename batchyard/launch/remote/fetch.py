"""Copy runs from a site to this machine."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batchyard.console.messages import counted, warn
from batchyard.launch.remote.inputs import LocalInput
from batchyard.launch.remote.site import Site
from batchyard.models import adapters, fingerprints
from batchyard.models.locate import adapter_base
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.metrics import METRICS, metric_of


def best_of(rows: Sequence[dict[str, Any]], metric: str) -> dict[str, Any]:
    """Return the completed run with the best value of `metric`, among a report's rows that share one test set."""

    def has(row: dict[str, Any], name: str) -> bool:
        return row["state"] == "completed" and isinstance(row.get(name), int | float) and math.isfinite(row[name])

    left_out = [row["id"] for row in rows if row["state"] != "completed"]
    if not (ranked := [row for row in rows if has(row, metric)]):
        others = [name for name in METRICS if any(has(row, name) for row in rows)]
        fix = f"They have {', '.join(others)}." if others else "`status` shows how far they are."
        raise Refused(Problem("--best", metric, "no completed run of these has it", fix))
    if left_out:
        reason = f"The ranking leaves out {counted(len(left_out), 'unfinished run')}, such as {left_out[0]}"
        warn(reason)
    by_set = {row.get("test_set") or row["id"]: row["id"] for row in reversed(ranked)}
    if len(by_set) > 1:
        one, other, *_ = sorted(by_set.values())
        reason = f"{one} and {other} were not scored on the same test set, so their {metric} does not rank them"
        fix = "Evaluate the models with one data.path and rank that sweep, or fetch a run by its id."
        raise Refused(Problem("--best", metric, reason, fix))
    if count := metric_of(metric).tokens:
        _refuse_other_tokenizers(ranked, metric, count)
    return max(ranked, key=lambda row: metric_of(metric).sign * row[metric])


def _refuse_other_tokenizers(rows: Sequence[dict[str, Any]], metric: str, count: str) -> None:
    """Refuse to rank by a per-token metric if the tokenizers may differ, judging by their token counts."""
    models, counts = ({row.get(key) for row in rows} for key in ("model.name", count))
    if len(models) > 1 and (len(counts) > 1 or None in counts):
        reason = "is measured per token, and these models may not share a tokenizer"
        raise Refused(Problem("--best", metric, reason, "Rank them by chrf or bits_per_byte."))


def bring(site: Site, there: Path, run: Run, *, with_model: bool, staged: Sequence[str]) -> None:
    """Copy a run's folder from the site, without its checkpoints.

    `staged` lists this machine's paths that the site has copies of, among which an adapter's base model may be.
    """
    excluded = ["/checkpoints/", ".*", *([] if with_model else ["/model/"])]
    # result.json marks a run as complete, so it is copied last.
    for also in (["/result.json"], []):
        site.ssh.receive(there, run.dir, "--times", *(f"--exclude={name}" for name in excluded + also))
    if with_model and (base := adapter_base(run.model_dir)) and Path(base).is_absolute():
        _point_at_local_base(site, run, Path(base), staged)


def _point_at_local_base(site: Site, run: Run, base: Path, staged: Sequence[str]) -> None:
    """Point a fetched adapter at its base model on this machine, in place of the site's path.

    Only the same files that it was trained on will do.
    """
    config, trained_on = run.model_dir / "adapter_config.json", adapters.trained_on(run.model_dir).fingerprint

    def is_base(path: Path) -> bool:
        if trained_on:
            return fingerprints.is_model(path, trained_on, str(run.root.dir), remember=True)
        return LocalInput("model.name", "", path).place(site.root) == base

    found = next(filter(is_base, (Path(path) for path in staged if Path(path).name == base.name)), None)
    if found is None and base.parent.parent == site.root.run(run.id).dir.parent:
        found = run.root.run(base.parent.name).model_dir
        fix = f"Fetch {base.parent.name} too."
    else:
        fix = f"Copy it here, and name it as base_model_name_or_path in {config}."
    if found:
        files.write_json(config, files.read_json(config) | {"base_model_name_or_path": str(found)})
    if not (found and found.exists()):
        reason = f"{run.id} is an adapter for {base}, which only the site has"
        warn(reason, fix)
