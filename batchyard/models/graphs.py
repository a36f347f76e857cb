"""Replay a pass as a CUDA graph. A decoding pass is a thousand kernels that take longer to launch than to run."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from batchyard.models.overflow import refuse_overflow


def can_capture(model: Any) -> bool:
    """Return whether a forward pass stays on the GPU, as a graph needs. 8-bit layers read outliers on the host."""
    return model.device.type == "cuda" and not getattr(model, "is_loaded_in_8bit", False)


class Graphs:
    """One graph for each shape of a pass. If one cannot be captured, or gives other logits, none is used.

    Not for a process that trains: up to torch 2.11, a failed capture breaks the GPU's random numbers for good.
    """

    def __init__(self) -> None:
        self.work = True
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}

    def run(self, shape: Hashable, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return the logits of `forward`, which must read the same tensors at each call and be safe to repeat."""
        if shape not in self._captured:
            return self._capture(shape, forward)
        graph, logits = self._captured[shape]
        graph.replay()
        refuse_overflow(logits)
        return logits

    def _capture(self, shape: Hashable, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        main, side = torch.cuda.current_stream(), _side_stream()
        # Libraries set themselves up for a stream on first use, which a capture does not allow.
        side.wait_stream(main)
        with torch.cuda.stream(side):
            expected = forward()
        main.wait_stream(side)
        try:
            # Each graph's logits are read before the next runs, so all can share their memory.
            graph, pool = torch.cuda.CUDAGraph(), next((first.pool() for first, _ in self._captured.values()), None)
            # Thread-local, or NCCL's watchdog would break the capture. The outer context restores the stream.
            with torch.cuda.stream(main), torch.cuda.graph(graph, pool, side, "thread_local"):
                logits = forward()
            graph.replay()
            failure = None if torch.allclose(logits, expected, rtol=1e-2, atol=1e-2) else "it gives other results"
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
        if failure:
            print(f"Decoding does without CUDA graphs: {failure}.")
            self.work = False
        else:
            self._captured[shape] = (graph, logits)
        return expected


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Return the one stream that captures, since cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream()
