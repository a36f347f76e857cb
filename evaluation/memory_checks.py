"""Check that an evaluation or a generation run fits in device memory. Each rank holds the whole model."""

import functools
from collections.abc import Iterator

from batchyard.models.checks import model_shape
from batchyard.models.device_memory import DeviceMemory, fit_unknown, in_half_precision
from batchyard.models.lengths import Lengths
from batchyard.models.memory import GIB, MemorySettings, inference_bytes
from batchyard.models.source import ModelSource
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec


def check_memory(spec: PlannedSpec, lengths: Lengths) -> Iterator[Problem]:
    """Refuse a run that would run out of memory, and suggest a batch size or a quantization that fits."""
    shape, memory, generation = model_shape(spec), DeviceMemory.of(spec), spec.generation
    if shape is None or memory is None:
        # If the model's run has not saved it yet, that run's own check covers this one: training needs more memory.
        if shape or not spec.inherit:
            yield fit_unknown(shape)
        return
    rows = max(generation.num_beams, generation.num_return_sequences)
    batch, beams = (1, 1) if lengths.is_blocks else (generation.batch_size, rows)
    half_precision, bits = in_half_precision(spec, on_gpu=memory.on_gpu), ModelSource(spec).quantization

    def needed_at(length: int, batch: int, bits: str | None) -> float:
        new_tokens = 0 if lengths.is_blocks else generation.max_new_tokens
        if new_tokens is None:
            # `length` covers a source and its reference, and the output may be three times as long as the source.
            new_tokens = min(length + 32, max(1, (shape.positions or 3 * length) - length))
        return inference_bytes(
            shape, MemorySettings(1, batch * beams, length, half_precision, quantization=bits), new_tokens
        )

    if memory.holds(needed_at(lengths.at_most, batch, bits)):
        return
    needed = functools.partial(needed_at, length := lengths.longest)
    if memory.holds(needed(batch, bits)):
        return
    fix = "No setting fits: use a smaller model."
    quantizations = [bits] if bits else [None, "8bit", "4bit"]
    trials = ((size, quantization) for quantization in quantizations for size in range(batch, 0, -1))
    if found := next((trial for trial in trials if memory.holds(needed(*trial))), None):
        size, quantization = found
        settings = [f"model.quantization={quantization}"] if quantization != bits else []
        settings += [f"generation.batch_size={size}"] if size != batch else []
        fix = f"With {' '.join(settings)} it needs about {needed(*found) / GIB:.0f}."
    yield memory.too_small(spec, "evaluation" if spec.action.scores else "generation", needed(batch, bits), length, fix)
