"""Resolve `best:NAME`, where a run's spec depends on which of its candidates turns out best."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from batchyard.runs import files
from batchyard.runs.folder import Attempt, Root, Run
from batchyard.runs.rates import finite
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.metrics import metric_of
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import dump_spec, load_spec

_FILE = "choice.json"


@dataclass(frozen=True)
class Choice:
    """The specs that a run may have, one for each candidate, and the metric that decides between them."""

    # A figure of the candidates' results, such as `eval_loss`, or with its direction, such as `min:wer`.
    metric: str
    # By the candidate's id.
    specs: Mapping[str, PlannedSpec]

    def spec(self, root: Root) -> PlannedSpec:
        """Return the spec for the winning candidate, or the first spec until there is a winner."""
        return self.specs[winner(root, self.specs, self.metric) or next(iter(self.specs))]

    def write(self, run: Run) -> None:
        """Store only the keys in which the specs differ, so that `resume` can change the others."""
        trees = {name: spec.model_dump(mode="json") for name, spec in self.specs.items()}
        first = next(iter(trees.values()))
        differing = [key for key in first if any(tree[key] != first[key] for tree in trees.values())]
        changes = {name: {key: tree[key] for key in differing} for name, tree in trees.items()}
        files.write_json(run.dir / _FILE, {"metric": self.metric, "candidates": changes})


def winner(root: Root, candidates: Iterable[str], metric: str) -> str | None:
    """Return the id of the best run, or None until all have completed. A diverged run loses, and a tie goes by id."""
    runs = [root.run(run_id) for run_id in sorted(candidates)]
    if not all(run.is_completed() for run in runs):
        return None
    direction, _, metric = metric.partition(":") if metric.startswith(("max:", "min:")) else ("", "", metric)
    sign = {"max": 1, "min": -1}.get(direction) or metric_of(metric).sign
    figures = {run.id: value for run in runs if (value := finite(run.metrics().get(metric))) is not None}
    if not figures:
        reason = f"None of the {len(runs)} runs that best: chooses among has the figure {metric}"
        raise Refused(Problem("", None, reason))
    return max(figures, key=lambda run_id: sign * figures[run_id])


def chosen_spec(run: Run) -> PlannedSpec:
    """Load a run's spec, with the values for the winning candidate if it has one."""
    spec, stored = load_spec(run.spec_file), files.read_json(run.dir / _FILE)
    if not stored or not (best := winner(run.root, stored["candidates"], stored["metric"])):
        return spec
    return PlannedSpec.model_validate(spec.model_dump(mode="json") | stored["candidates"][best])


def settle_choice(attempt: Attempt) -> PlannedSpec:
    """Return the spec that an attempt starts with, and store it as the run's if it was chosen by `best:`."""
    spec = chosen_spec(run := attempt.run)
    if (run.dir / _FILE).exists():
        for folder in (run.dir, attempt.dir):
            files.write_text(folder / run.spec_file.name, dump_spec(spec))
    return spec
