"""Cache a baseline's translations under the root, so that the runs of a sweep translate each batch only once."""

import contextlib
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
from batchyard.spec.digest import json_digest

# Raise this when a change to the code makes the same model and settings give other translations.
_VERSION = 1
# The longest wait for another run's batch. A lock only saves work, so a killed run's must not hold up the others.
_PATIENCE_SECONDS = 60
_Batch = dict[int, Example]


class SharedTranslations:
    """Translates with a baseline, through a cache that has one file for each batch.

    A file is named by a hash of everything that decides its translations. A run creates a lock file before it
    translates a batch, so runs that work at the same time take different batches.
    """

    def __init__(self, system: System) -> None:
        self._system, self._spec = system, system.spec
        self._folder = Root(Path(self._spec.root)).cache_dir / f"translations-{json_digest(_identity(system), 16)}"
        # How many translations this process has read from the cache.
        self.reused = 0

    def outputs(self, examples: Mapping[int, Example]) -> Outputs:
        """Yield each example's index and translation. Batches that another run has locked come last."""
        locked = []
        for indices in in_batches(examples, self._spec.generation.batch_size):
            batch = {index: examples[index] for index in indices}
            if (file := self._file_of(batch)).exists() or self._try_lock(file):
                yield from self._read_or_make(batch, file)
            else:
                locked.append((batch, file))
        for batch, file in locked:
            _wait_for(file.with_suffix(".claim"))
            yield from self._read_or_make(batch, file)

    def _file_of(self, batch: _Batch) -> Path:
        examples = list(batch.values())
        # The source and reference decide the token limit, and the batch's first index decides the sampling seed.
        sides = [(one.source, one.target) for one in examples]
        first_index = next(iter(batch)) if self._spec.generation.do_sample else None
        shown = [self._system.inputs(examples), self._system.output_rules(examples[0])]
        return self._folder / f"{json_digest([shown, sides, first_index], 24)}.json"

    def _try_lock(self, file: Path) -> bool:
        """Lock a batch, and return False if another run has it.

        If the cache is not writable, every run translates it.
        """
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


def _wait_for(lock: Path) -> None:
    """Wait until the lock file is gone, or is `_PATIENCE_SECONDS` old."""
    with contextlib.suppress(OSError):
        # Another node's clock may be ahead of this one's, which would make the file's age negative.
        until = time.monotonic() + _PATIENCE_SECONDS - max(0, time.time() - lock.stat().st_mtime)
        while lock.exists() and time.monotonic() < until:
            time.sleep(0.2)


def _identity(system: System) -> Any:
    """List what decides a model's translations, apart from its inputs: software, device, weights and settings."""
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
