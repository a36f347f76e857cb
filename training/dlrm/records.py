"""Make batches of synthetic or Criteo records by index, so that a step has the same records on any number of ranks."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch

from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.dlrm import criteo, noise
from batchyard.training.dlrm.settings import DlrmSpec

# Dense features, one id for each sparse feature, and labels.
Records = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
# Returns the records with these indices.
Source = Callable[[range], Records]
_PREDICTIVE_TABLES = 3


def feature_names(dlrm: DlrmSpec) -> list[str]:
    return [f"feature_{index}" for index in range(len(dlrm.table_rows))]


def sources(spec: PlannedSpec) -> tuple[Source, Source]:
    """Return the training source and the validation source: Criteo's files under `dlrm.path`, or synthetic records."""
    dlrm = DlrmSpec.of(spec)
    if dlrm.path is None:
        return _synthetic(dlrm, "training"), _synthetic(dlrm, "validation")
    days = criteo.open_days(dlrm.path)
    if change := criteo.find_change(spec, days):
        raise RunError(str(change))
    return _from_days(days[:-1]), _from_days(days[-1:])


def _synthetic(dlrm: DlrmSpec, split: str) -> Source:
    """Return a source of random records with uniform features.

    The odds of a click depend on the ids in the smallest tables, so AUROC rises only if the model memorizes those ids.
    """
    stream, table_rows = f"{dlrm.seed} {split}", torch.tensor(dlrm.table_rows)
    predictive = table_rows.argsort(stable=True)[:_PREDICTIVE_TABLES].tolist()

    def read(numbers: range) -> Records:
        rows = torch.arange(numbers.start, numbers.stop)
        ids = noise.integers(f"{stream} ids", rows, len(table_rows)) % table_rows
        logits = sum(6 * noise.uniform(f"{dlrm.seed} effect {table}", ids[:, table], 1) - 3 for table in predictive)
        labels = noise.uniform(f"{stream} labels", rows, 1) < torch.sigmoid(logits)
        return noise.uniform(f"{stream} dense", rows, criteo.DENSE_FEATURES), ids, labels[:, 0].float()

    return read


def _from_days(days: list[criteo.Day]) -> Source:
    """Return a source that reads these days' records in file order, and starts again after the last."""
    starts = np.cumsum([0] + [len(day["labels"]) for day in days])

    def read(numbers: range) -> Records:
        pieces, done = [], 0
        while done < len(numbers):
            position = (numbers.start + done) % starts[-1]
            day = int(np.searchsorted(starts, position, side="right")) - 1
            first = position - starts[day]
            pieces.append({part: array[first : first + len(numbers) - done] for part, array in days[day].items()})
            done += len(pieces[-1]["labels"])
        dense, ids, labels = (
            torch.from_numpy(np.concatenate([piece[part] for piece in pieces]).astype(kind))
            for part, kind in (("dense", np.float32), ("sparse", np.int64), ("labels", np.float32))
        )
        return dense, ids, labels[:, 0]

    return read


def batch_of(records: Records, dlrm: DlrmSpec) -> Batch:
    """Turn records into a multi-hot batch. As in MLPerf's DLRM v2, each id always expands to the same further rows."""
    dense, ids, labels = records
    bags = []
    for table, (rows, size) in enumerate(zip(dlrm.table_rows, dlrm.multi_hot, strict=True)):
        first = ids[:, table] % rows
        others = [noise.integers(f"bag {table}", first, size - 1) % rows] if size > 1 else []
        bags.append(torch.cat([first[:, None], *others], dim=1).flatten())
    sparse = KeyedJaggedTensor(
        keys=feature_names(dlrm),
        values=torch.cat(bags),
        lengths=torch.tensor(dlrm.multi_hot, dtype=torch.int32).repeat_interleave(len(labels)),
        length_per_key=list(map(len, bags)),
    )
    return Batch(dense, sparse, labels)


class Loader:
    """Prefetches this rank's part of each global batch in background threads."""

    def __init__(self, dlrm: DlrmSpec, rank: int, world_size: int, device: torch.device) -> None:
        self.dlrm, self.rank, self.device = dlrm, rank, device
        self.size = dlrm.global_batch_size // world_size
        # On a CPU the model needs the cores, so one thread loads.
        self.threads = torch.get_num_threads() if device.type == "cuda" else 1
        self.seconds_waited = 0.0

    def _make(self, source: Source, number: int) -> Batch:
        first = number * self.dlrm.global_batch_size + self.rank * self.size
        batch = batch_of(source(range(first, first + self.size)), self.dlrm)
        if self.device.type == "cpu":
            return batch
        # A new thread starts on the first GPU, and would create a CUDA context there.
        with torch.cuda.device(self.device):
            return batch.pin_memory()

    def batches(self, source: Source, numbers: Iterable[int]) -> Iterator[Batch]:
        ahead = collections.deque[Future[Batch]]()
        with ThreadPoolExecutor(self.threads) as pool:
            for number in numbers:
                ahead.append(pool.submit(self._make, source, number))
                if len(ahead) > 2 * self.threads:
                    yield self._wait_for(ahead.popleft())
            yield from map(self._wait_for, ahead)

    def _wait_for(self, batch: Future[Batch]) -> Batch:
        began = time.perf_counter()
        made = batch.result()
        self.seconds_waited += time.perf_counter() - began
        return made
