"""Checks of a DLRM run, made before it is submitted."""

import importlib.util
from collections.abc import Iterator

import psutil

from batchyard.hpc_tech.storage import project_root
from batchyard.models.checks import check_installed
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.errors import Problem
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.training.dlrm import criteo
from batchyard.training.dlrm.settings import DlrmSpec

# A weight and its Adagrad sum, both in FP32.
_BYTES_PER_WEIGHT = 8
# The share of each GPU's memory that is kept for the dense layers and their activations.
RESERVED_SHARE = 0.15


def table_bytes(dlrm: DlrmSpec) -> int:
    """Return the size of all embedding tables with their optimizer state."""
    return sum(dlrm.table_rows) * dlrm.embedding_dim * _BYTES_PER_WEIGHT


def locate(spec: Spec) -> keys.Tree:
    """Make `dlrm.path` absolute, fingerprint its files for the run's id, and shorten a rehearsal."""
    dlrm = DlrmSpec.of(spec)
    if spec.rehearse:
        dlrm = dlrm.model_copy(update={"max_steps": min(dlrm.max_steps, 2 * dlrm.logging_steps)})
    if dlrm.path is None or not importlib.util.find_spec("numpy"):
        return {"dlrm": dlrm}
    path = str(absolute(dlrm.path))
    # Refuse a damaged file now, before fingerprinting reads all of them.
    criteo.open_days(path)
    root = Root.locate(spec.root, project_root(spec.cluster))
    fingerprints = {"criteo": criteo.fingerprint(path, str(root.dir), remember=not spec.dry_run)}
    return {"dlrm": dlrm.model_copy(update={"path": path}), "fingerprints": fingerprints}


def check(spec: PlannedSpec) -> Iterator[Problem]:
    dlrm, ranks = DlrmSpec.of(spec), spec.placement.ranks
    yield from check_installed("dlrm", "torch", "numpy", "torchmetrics")
    for problem in check_installed("dlrm", "torchrec", "fbgemm_gpu"):
        fix = "Install FBGEMM's build for your devices, then `pip install --no-deps torchrec`: see docs/dlrm.md."
        yield Problem("", None, problem.reason, fix, problem.check)
    yield from _check_shape(dlrm)
    yield from _check_memory(spec)
    if dlrm.global_batch_size % ranks:
        fix = f"Use a multiple of {ranks}."
        yield Problem("dlrm.global_batch_size", dlrm.global_batch_size, f"cannot be split among {ranks} ranks", fix)
    if dlrm.max_steps <= dlrm.logging_steps:
        reason, fix = f"the first {dlrm.logging_steps} only warm up, so none is timed", "Lower dlrm.logging_steps."
        yield Problem("dlrm.max_steps", dlrm.max_steps, reason, fix, "warmup", "warning")
    if dlrm.decay_steps and dlrm.decay_start < dlrm.warmup_steps:
        reason = f"comes before the warm-up's end, at step {dlrm.warmup_steps}"
        yield Problem("dlrm.decay_start", dlrm.decay_start, reason, "Raise it.")
    if dlrm.path and "criteo" in spec.fingerprints:
        yield from _check_criteo(dlrm, days := criteo.open_days(dlrm.path))
        yield from filter(None, [criteo.find_change(spec, days)])


def _check_shape(dlrm: DlrmSpec) -> Iterator[Problem]:
    if len(dlrm.multi_hot) != len(dlrm.table_rows):
        reason = f"has {len(dlrm.multi_hot)} sizes for {len(dlrm.table_rows)} tables"
        yield Problem("dlrm.multi_hot", None, reason, "Give one for each of dlrm.table_rows.")
    if dlrm.embedding_dim % 4:
        yield Problem("dlrm.embedding_dim", dlrm.embedding_dim, "FBGEMM needs a multiple of 4")
    if dlrm.dense_layers[-1] != dlrm.embedding_dim:
        reason = f"must end in dlrm.embedding_dim, which is {dlrm.embedding_dim}"
        yield Problem("dlrm.dense_layers", dlrm.dense_layers, reason)
    if dlrm.top_layers[-1] != 1 or len(dlrm.top_layers) < 2:
        yield Problem("dlrm.top_layers", dlrm.top_layers, "must be at least one hidden layer, and then 1")


def _check_memory(spec: PlannedSpec) -> Iterator[Problem]:
    placement, node, needed = spec.placement, spec.placement.node, table_bytes(DlrmSpec.of(spec)) / 2**30
    if placement.gpus_per_node:
        each, where = node and node.gpu_memory_gb, "the GPU memory that they may use"
        available = each and each * placement.ranks * (1 - RESERVED_SHARE)
    elif spec.cluster.scheduler == "local":
        available, where = psutil.virtual_memory().total / 2**30, "this machine's memory"
    else:
        each = placement.memory_gb or (node and node.memory_gb)
        available, where = each and each * placement.nodes, "the nodes' memory"
    if available and needed > available:
        reason = f"the tables and their optimizer state take {needed:,.0f} GiB, of {available:,.0f} in {where}"
        yield Problem("dlrm.table_rows", None, reason, "Use more GPUs, or experiment=dlrm-cpu.", "memory")


def _check_criteo(dlrm: DlrmSpec, days: list[criteo.Day]) -> Iterator[Problem]:
    if len(dlrm.table_rows) != criteo.SPARSE_FEATURES:
        reason = f"has {len(dlrm.table_rows)} tables, and Criteo has {criteo.SPARSE_FEATURES} sparse features"
        yield Problem("dlrm.table_rows", None, reason)
    if dlrm.validation_records > (held_out := criteo.records_in(days[-1:])):
        reason = f"the last day has only {held_out:,}"
        yield Problem("dlrm.validation_records", dlrm.validation_records, reason, "Lower it.")
    if dlrm.global_batch_size > (training := criteo.records_in(days[:-1])):
        reason = f"the days before the last have only {training:,} records"
        yield Problem("dlrm.global_batch_size", dlrm.global_batch_size, reason, "Lower it.")
