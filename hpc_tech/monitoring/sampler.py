"""Sample a node's GPUs, CPUs and memory while its ranks run. An error here never fails the run."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from batchyard.hpc_tech.drivers import has_driver
from batchyard.hpc_tech.monitoring.usage import IdleWatch, Sample
from batchyard.hpc_tech.ranks import Rank
from batchyard.runs import files
from batchyard.runs.folder import Attempt
from batchyard.spec.durations import to_seconds, to_text
from batchyard.spec.spec import PlannedSpec

_VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_ANSWER_SECONDS = 60
_LAST_SAMPLE_SECONDS = 0.25


@contextlib.contextmanager
def monitored(attempt: Attempt, spec: PlannedSpec, rank: Rank) -> Iterator[None]:
    """Sample this rank's node in a background thread for the length of the `with` block."""
    sampler = Sampler(attempt, spec, rank)
    if spec.monitoring.enabled and (sampler.watches_host or sampler.gpu_count):
        with contextlib.suppress(RuntimeError):
            sampler.start()
    try:
        yield
    finally:
        sampler.stop()


def _gpus_to_watch(spec: PlannedSpec, rank: Rank) -> int:
    """Return how many GPUs this rank samples.

    A node's first rank samples all of the run's GPUs there, unless each rank sees only its own.
    """
    held = spec.placement.gpus_per_node
    if not held and spec.cluster.scheduler == "local" and spec.resources.gpus_per_node is None and has_driver():
        held = spec.placement.ranks_per_node
    listed = [len(list(filter(None, os.environ[name].split(",")))) for name in _VISIBILITY if name in os.environ]
    seen = min([held, *listed])
    is_bound = spec.cluster.scheduler == "slurm" and seen * spec.placement.ranks_per_node <= held
    return seen if rank.local_index == 0 or is_bound else 0


class Sampler(threading.Thread):
    def __init__(self, attempt: Attempt, spec: PlannedSpec, rank: Rank) -> None:
        super().__init__(name="monitoring", daemon=True)
        self.watches_host, self.gpu_count = rank.local_index == 0, _gpus_to_watch(spec, rank)
        self._file = attempt.usage_file(rank.index)
        self._node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
        self._interval = to_seconds(spec.monitoring.interval)
        self._idle = IdleWatch(to_seconds(spec.monitoring.idle_after))
        self._stopping = threading.Event()
        self._reader: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        with contextlib.suppress(Exception):
            if self.gpu_count:
                command = [sys.executable, "-P", str(Path(__file__).with_name("gpus.py")), str(self.gpu_count)]
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                # In its own session, so that it survives Ctrl-C and can take the last sample.
                self._reader = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True, **pipes)
        self._record(first=True)
        # The first pauses are short, so that a short run has samples too.
        pause = 1
        while not self._stopping.wait(min(pause, self._interval)):
            pause = min(2 * pause, self._interval)
            self._record()
        self._record()
        self._end_reader()

    def stop(self) -> None:
        self._stopping.set()
        if self.is_alive():
            self.join(_LAST_SAMPLE_SECONDS)
        self._end_reader()

    def _end_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            # Do not wait for it: a process that is stuck in the driver cannot even be killed.
            reader.kill()

    def _record(self, *, first: bool = False) -> None:
        with contextlib.suppress(Exception):
            gpus = self._read_gpus()
            sample: Sample = {"time": round(time.time(), 3), "node": self._node, "gpus": gpus}
            if self.watches_host:
                memory, cpu_percent = psutil.virtual_memory(), psutil.cpu_percent()
                sample["memory_gib"] = round((memory.total - memory.available) / 2**30, 3)
                # psutil gives the mean since its previous call, so the first value means nothing.
                if not first:
                    sample["cpu_percent"] = cpu_percent
            files.append_json_lines(self._file, [sample])
            for gpu, seconds in self._idle.add(sample):
                print(f"warning: GPU {gpu} on {self._node} has been idle for {to_text(seconds)}.", flush=True)

    def _read_gpus(self) -> list[dict[str, float]]:
        if (reader := self._reader) is None:
            return []
        assert reader.stdin and reader.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(reader.stdin.fileno(), b"\n")
        line = reader.stdout.readline() if select.select([reader.stdout], [], [], _ANSWER_SECONDS)[0] else b""
        answer = json.loads(line) if line.endswith(b"\n") else {}
        if "gpus" not in answer:
            self._end_reader()
            if has_driver() and not self._stopping.is_set():
                print(f"The GPUs are not monitored ({answer.get('error') or 'no answer'}).", flush=True)
        return answer.get("gpus", [])
