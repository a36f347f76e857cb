"""The examples of a spec: read, filtered and split."""

import functools
import random
from collections import Counter
from dataclasses import dataclass

from batchyard.data_tools import inputs
from batchyard.data_tools.readers import Example, read_examples
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

# Fixed, so that runs with different seeds are validated on the same examples.
_SPLIT_SEED = 0


@dataclass(frozen=True)
class Corpus:
    examples: list[Example]
    validation: list[Example]
    dropped: Counter[str]

    @functools.cached_property
    def longest_bytes(self) -> int:
        return max(len(example.source.encode()) + len(example.target.encode()) for example in self.examples)


def load_corpus(data: DataSpec, root: str, *, split: bool) -> Corpus:
    return _load(data.model_dump_json(exclude={"max_length"}), root, split)


def load_submitted_corpus(spec: PlannedSpec, *, split: bool) -> Corpus:
    """The data is too large to snapshot, so a worker makes sure that it is still what was submitted."""
    if inputs.fingerprint(spec.data, spec.root) != spec.fingerprints["data"]:
        names = ", ".join((*spec.data.inputs, *spec.data.validation_inputs))
        raise RunError(f"the data changed after submission ({names}). Restore it, or submit again as a new run.")
    return load_corpus(spec.data, spec.root, split=split)


@functools.lru_cache(maxsize=4)
def _load(data_json: str, root: str, split: bool) -> Corpus:
    data, dropped = DataSpec.model_validate_json(data_json), Counter[str]()

    def read(names: tuple[str, ...], limit: int | None) -> list[Example]:
        found = read_examples([inputs.file_of(name, root) for name in names], data)
        kept = [example for example in found if example.target and (example.source or data.task == "text")]
        dropped["with an empty side"] += sum(map(any, found)) - len(kept)
        if not kept:
            raise RunError(f"{' and '.join(names)}: no examples found.")
        return kept[:limit]

    examples = read(data.inputs, data.max_examples)
    if not split or not data.validation:
        return Corpus(examples, [], +dropped)
    if not isinstance(data.validation, float):
        return Corpus(examples, read(data.validation_inputs, None), +dropped)
    count = max(1, round(data.validation * len(examples)))
    if count >= len(examples):
        raise RunError(f"data.validation={data.validation} holds out all {count} examples. Set it to 0 or add data.")
    held_out = set(random.Random(_SPLIT_SEED).sample(range(len(examples)), count))
    kept = [example for index, example in enumerate(examples) if index not in held_out]
    return Corpus(kept, [examples[index] for index in sorted(held_out)], +dropped)
