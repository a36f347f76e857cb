"""Trainings and their evaluations as run folders, with translations of a chosen quality and their real scores."""

import random

from batchyard.evaluation import scores
from batchyard.runs import files

from . import corpora
from .records import write_run

SETS = {"news": "hr", "R&D_50% #1": "de"}
METRICS = ["chrf", "ter"]


def translations(quality, seed):
    """The references, with each word kept by that chance."""
    draw = random.Random(seed).random
    references = [target for _, target in corpora.sample_pairs()[:20]]
    return [" ".join(word if draw() < quality else "x" for word in text.split()) for text in references]


class Lab:
    def __init__(self, user, planned, model):
        self.user, self._count, self.tuned = user, 0, f"{model.name} tuned"
        self._training, self._evaluation = planned("experiment=mt-train", f"model.name={model}", "then=mt-eval")

    def _write(self, kind, spec, changes, *content, **options):
        self._count += 1
        spec = spec | {key: spec[key] | own if isinstance(own, dict) else own for key, own in changes.items()}
        return write_run(self.user, f"{kind}{self._count:02}", spec, *content, **options)

    def train(self, rate=1e-4, seed=1, **changes):
        steps = [{"step": step, "loss": 4 / step + seed / 10 - rate * 100} for step in range(1, 6)]
        steps = [row | {"eval_loss": row["loss"] + 0.1} for row in steps]
        changes |= {"trainer": {"learning_rate": rate, "seed": seed}}
        return self._write("train", self._training, changes, {"eval_loss": steps[-1]["loss"]}, steps=steps).id

    def score(self, model, quality, seed=0, *, baseline=None, sets=SETS, failure=None, counts=(), **changes):
        """`baseline` is the quality of org/base, where the run scores that too."""
        parts, rows, pairs = [], [], corpora.sample_pairs()[:20]
        for name, language in sets.items():
            references, ours = [target for _, target in pairs], translations(quality, f"{seed}{name}")
            theirs = baseline and translations(baseline, f"0{name}")
            found = scores.compare(theirs, ours, [references], METRICS, language) if theirs else None
            parts.append(
                {"name": name, **dict(counts)} | (found or scores.score(ours, [references], METRICS, language))
            )
            for place, (source, reference) in enumerate(pairs):
                row = {"source": f"{language} {source}", "reference": reference, "hypothesis": ours[place], "set": name}
                rows.append(row | ({"baseline": theirs[place]} if theirs else {}))
        sources = [
            {"name": name, "path": f"/{language}.tsv", "target_lang": language} for name, language in sets.items()
        ]
        changes |= {"model": {"name": model}, "data": {"path": None, "sources": sources}}
        result = {"sets": parts} | ({"baseline": "org/base"} if baseline else {})
        run = self._write("test", self._evaluation, changes, result, failure=failure)
        files.append_json_lines(run.predictions_file, rows)
        return run

    def sweep(self, **options):
        """Two learning rates by three seeds, of which the higher is the better."""
        return [
            self.score(self.train(rate, seed, name="a_b & {c}"), quality, seed, **options)
            for rate, quality in ((1e-4, 0.52), (1e-3, 0.9))
            for seed in (1, 2, 3)
        ]
