"""A baseline's translations in the root's cache, so that the points of a sweep make each batch once between them."""

import contextlib
import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from batchyard.data_tools.examples import Example
from batchyard.evaluation.system import System
from batchyard.evaluation.translator import Outputs, Translation, in_batches
from batchyard.models import fingerprints, locate
from batchyard.runs import files
from batchyard.runs.folder import Root

# Raise this when the same model and settings come to give other translations.
_VERSION = 1
# A claim only saves work, so one whose run was killed must not hold up the others for long.
_PATIENCE_SECONDS = 60
_Batch = dict[int, Example]


class SharedTranslations:
    """A batch is named by all that decides its translations. Runs that go side by side claim different ones."""

    def __init__(self, system: System) -> None:
        self._system, self._spec = system, system.spec
        self._folder = Root(Path(self._spec.root)).cache_dir / f"translations-{_digest(_identity(system))[:16]}"
        # How many translations this process has taken from others.
        self.reused = 0

    def outputs(self, examples: Mapping[int, Example]) -> Outputs:
        taken = []
        for indices in in_batches(examples, self._spec.generation.batch_size):
            batch = {index: examples[index] for index in indices}
            if (file := self._file_of(batch)).exists() or self._claim(file):
                yield from self._read_or_make(batch, file)
            else:
                taken.append((batch, file))
        for batch, file in taken:
            _wait_for(file.with_suffix(".claim"))
            yield from self._read_or_make(batch, file)

    def _file_of(self, batch: _Batch) -> Path:
        examples = list(batch.values())
        # The sides set the limits, and the place a sample's seed.
        sides = [(one.source, one.target) for one in examples]
        place = next(iter(batch)) if self._spec.generation.do_sample else None
        shown = [self._system.inputs(examples), self._system.output_rules(examples[0])]
        return self._folder / f"{_digest([shown, sides, place])[:24]}.json"

    def _claim(self, file: Path) -> bool:
        """Say whether this process is to make the batch. Where the cache cannot be written, each makes its own."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".claim").touch(exist_ok=False)
        except OSError:
            return not file.with_suffix(".claim").exists()
        return True

    def _read_or_make(self, batch: _Batch, file: Path) -> list[tuple[int, list[Translation]]]:
        try:
            if isinstance(rows := files.read_json(file), list) and len(rows) == len(batch):
                self.reused += len(batch)
                return [(index, [Translation(*row)]) for index, row in zip(batch, rows, strict=True)]
            found = dict(self._system.outputs(batch))
            with contextlib.suppress(OSError):
                files.write_json(file, [found[index][0] for index in batch])
            return list(found.items())
        finally:
            with contextlib.suppress(OSError):
                file.with_suffix(".claim").unlink()


def _wait_for(claim: Path) -> None:
    with contextlib.suppress(OSError):
        # Nodes' clocks may differ.
        until = time.monotonic() + _PATIENCE_SECONDS - max(0, time.time() - claim.stat().st_mtime)
        while claim.exists() and time.monotonic() < until:
            time.sleep(0.2)


def _identity(system: System) -> Any:
    source, spec = system.source, system.spec
    parts = [
        (source.folder, spec.model.revision),
        *([(source.weights_folder, source.base_revision)] * bool(source.base)),
    ]
    weights = [
        revision
        if locate.is_commit(revision) or not folder
        else fingerprints.of_model(folder, spec.root, remember=True)
        for folder, revision in parts
    ]
    device = torch.cuda.get_device_name(system.device) if system.device.type == "cuda" else "cpu"
    return [
        [_VERSION, torch.__version__, transformers.__version__, device],
        [weights, all(weights) or source.name, spec.model.random_weights],
        [system.precision, source.quantization, spec.model.attention, "positions" in spec.skip_checks],
        spec.generation.model_dump(exclude_defaults=True),
    ]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
