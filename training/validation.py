"""Score the held-out examples during a run, and choose the model that the run keeps."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchyard.data_tools.batching import MicroBatch
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.tokenizing import Encoder
from batchyard.runs import files
from batchyard.spec.errors import RunError
from batchyard.spec.metrics import metric_of
from batchyard.training.final_model import put_in_place, save_for_use
from batchyard.training.trainer import StepTrainer

_EXAMPLES_PER_RANK_AT_ONCE = 256
_SELECTION = "selection.json"


class Validator:
    """Validates a trainer's model and keeps the best one. All ranks call every method together."""

    def __init__(self, trainer: StepTrainer) -> None:
        self._trainer, self._context, self._spec = trainer, trainer.context, trainer.spec
        self._baseline_file = self._context.run_dir / "baseline.json"
        self._latest: tuple[int, dict[str, float]] | None = None
        # How long the last validation took.
        self.seconds = 0.0
        # The indices of each source's held-out examples.
        self.by_source: dict[str, np.ndarray] = {}

    @property
    def micro_batch(self) -> MicroBatch:
        """The size limit of a micro-batch that needs no gradients."""
        limit, size = self._trainer.micro_batch, self._spec.trainer.per_device_eval_batch_size
        return dataclasses.replace(limit, examples=size) if size else limit

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[Any]:
        """Yield the model in evaluation mode, with gradients off and autocast on."""
        trainer = self._trainer
        model = trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model
        model.eval()
        with torch.no_grad(), trainer.accelerator.autocast():
            yield model

    def record_baseline(self) -> None:
        scores = self._measure()
        if self._context.rank == 0:
            files.write_json(self._baseline_file, {f"{name}_before": value for name, value in scores.items()})

    def validate(self) -> dict[str, float]:
        step = self._trainer.state.global_step
        if self._latest is None or self._latest[0] != step:
            self._latest = (step, self._measure())
            if self._spec.trainer.load_best_model_at_end:
                self._save_if_best(*self._latest)
        return self._latest[1]

    def closing_scores(self) -> dict[str, float]:
        """Return the validation scores from before and after training."""
        return (files.read_json(self._baseline_file) or {}) | self.validate() if self._trainer.eval_dataset else {}

    def keep_model(self) -> dict[str, Any]:
        """Save the last or the best model as `model/`. If it is the best, return its step and scores."""
        unfinished, best = self._context.run_dir / ".model", self._best()
        if best is None:
            save_for_use(self._trainer, unfinished)
        if self._context.rank == 0:
            if best:
                files.remove_folder(unfinished)
                shutil.copytree(best[0], unfinished, ignore=shutil.ignore_patterns(_SELECTION))
            put_in_place(unfinished, self._context.run)
        self._context.peers.barrier()
        return best[1] if best else {}

    def _best(self) -> tuple[Path, dict[str, Any]] | None:
        found = None
        if self._context.rank == 0:
            folders = self._context.run.checkpoints_dir.glob("best-*")
            saved = [(folder, record) for folder in folders if (record := files.read_json(folder / _SELECTION))]
            found = min(saved, key=lambda entry: self._badness(entry[1]), default=None)
        return self._context.peers.gather(found)[0]

    def _badness(self, scores: dict[str, Any]) -> float:
        name = self._spec.trainer.deciding_score
        # NaN compares as false with everything, and would otherwise replace the best model.
        return math.inf if math.isnan(scores[name]) else -metric_of(name).sign * scores[name]

    def _save_if_best(self, step: int, scores: dict[str, float]) -> None:
        """Save the model if its score is the best so far.

        Its folder counts only once it has its `selection.json`, so a kill while saving leaves the previous best.
        """
        best, folder = self._best(), self._context.run.checkpoints_dir / f"best-{step}-{self._context.attempt.number}"
        if best and self._badness(best[1]) <= self._badness(scores):
            return
        with self._context.busy("saving the best model"):
            save_for_use(self._trainer, folder)
        if self._context.rank == 0:
            files.write_json(folder / _SELECTION, {"best_step": step, **scores})
            for other in set(folder.parent.glob("best-*")) - {folder}:
                files.remove_folder(other)

    def _measure(self) -> dict[str, float]:
        began = time.monotonic()
        with self.without_gradients() as model, self._context.busy("validating"):
            scores = self.losses(model)
            scores |= self._translation_scores() if self._spec.trainer.eval_translations else {}
        self.seconds = time.monotonic() - began
        return scores

    def losses(self, model: Any) -> dict[str, float]:
        """Return the mean loss of the held-out tokens. That of `Trainer.evaluate` would depend on the batch size."""
        sets = self.by_source or {"": np.arange(len(self._trainer.eval_dataset))}
        sums = {name: self._summed_loss(model, indices) for name, indices in sets.items()}
        loss, tokens = map(sum, zip(*sums.values(), strict=True))
        # Trackers take only some characters in a name.
        own = {"eval_loss_" + re.sub(r"[^\w.-]", "_", name): one / count for name, (one, count) in sums.items() if name}
        return {"eval_loss": loss / tokens, **own}

    def _summed_loss(self, model: Any, indices: np.ndarray) -> tuple[float, int]:
        trainer, context, limit = self._trainer, self._context, self.micro_batch
        total, tokens = torch.zeros((), dtype=torch.float64, device=trainer.args.device), 0
        at_once = _EXAMPLES_PER_RANK_AT_ONCE * context.world_size
        with trainer.likelihood.active():
            for start in range(0, len(indices), at_once):
                batches, learned = trainer.micro_batches(trainer.eval_dataset, indices[start : start + at_once], limit)
                tokens += learned
                for batch in batches:
                    total += trainer.likelihood.losses(model, batch).sum()
        return sum(context.peers.gather(total.item())), tokens

    def _translation_scores(self) -> dict[str, float]:
        from batchyard.evaluation.scores import score
        from batchyard.evaluation.translator import Translator

        context, spec, pairs = self._context, self._spec, self._pairs
        if not pairs:
            reason = "trainer.eval_translations needs held-out translations with references, and there are none"
            raise RunError(f"{reason}. Leave it out, or give such pairs as data.validation.")
        encoder = Encoder(self._trainer.processing_class, spec.prompt, spec.data, format_version=spec.format_version)
        mine = dict(list(enumerate(pairs))[context.rank :: context.world_size])
        done: dict[int, Any] = {}
        with self._in_lockstep():
            for origin in dict.fromkeys(pair.origin for pair in mine.values()):
                own = {index: pair for index, pair in mine.items() if pair.origin == origin}
                done |= Translator(self._trainer.model, encoder, spec.generation, origin=origin).translate(own)
        texts = {index: found.text for part in context.peers.gather(done) for index, found in part.items()}
        hypotheses, references = [texts[index] for index in range(len(pairs))], [[pair.target for pair in pairs]]
        mixture, sources, scores = Mixture(spec.data), [pair.source for pair in pairs], {}
        languages = [mixture.languages_of(pair)[1] for pair in pairs]
        # A learned metric loads a model, which one rank is enough for.
        if context.rank == 0:
            scores = score(hypotheses, references, spec.metrics, languages, False, sources=sources, spec=spec)
        scores = context.peers.gather(scores)[0]
        return {f"eval_{name}": scores[name] for name in spec.metrics}

    @functools.cached_property
    def _pairs(self) -> list[Example]:
        pairs = self._context.peers.gather(self._first_pairs() if self._context.rank == 0 else [])[0]
        backward = [Example(pair.target, pair.source, backward=True, origin=pair.origin) for pair in pairs]
        return pairs + backward * self._spec.data.both_directions

    def _first_pairs(self) -> list[Example]:
        """Return the held-out pairs to translate, taking one from each source in turn."""
        mixture, by_origin = Mixture(self._spec.data), dict[str, list[Example]]()
        # Rows of format 1 name no source, and all of its sources are alike.
        unnamed = "" if self._spec.data.validation_inputs else next(iter(mixture.parts))
        for row in files.read_json_lines(self._context.run.validation_file):
            data = mixture.data_of(origin := row.get("set", unnamed))
            # A preference pair may have no reference.
            if data.task == "translation" and data.target_lang in row:
                pair = Example(row[data.source_lang], row[data.target_lang], origin=origin)
                by_origin.setdefault(origin, []).append(pair)
        in_turn = (pair for row in itertools.zip_longest(*by_origin.values()) for pair in row if pair)
        return list(itertools.islice(in_turn, self._spec.trainer.eval_translations))

    @contextlib.contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Keep ZeRO-3's ranks in step while they generate.

        Every forward pass gathers weights from all ranks, so a rank that is done runs dummy passes until all are.
        """
        if self._spec.deepspeed.stage != 3:
            yield
            return
        model, peers = self._trainer.model, self._context.peers
        innermost = getattr(model, "get_base_model", lambda: model)().base_model

        def announce(*_: Any) -> None:
            peers.any(True)

        with innermost.register_forward_pre_hook(announce, prepend=True):
            yield
        while peers.any(False):
            model(input_ids=torch.zeros((1, 1), dtype=torch.int64, device=self._trainer.args.device), use_cache=False)
