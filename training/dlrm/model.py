"""The DLRM model, with its embedding tables sharded over the ranks, and its optimizer."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training.dlrm import criteo, noise
from batchyard.training.dlrm.checks import RESERVED_SHARE
from batchyard.training.dlrm.records import feature_names
from batchyard.training.dlrm.settings import DlrmSpec

_ADAGRAD_EPS = 1e-8
_ROWS_AT_A_TIME = 1 << 16


class _Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        """Allow every kind of sharding but replication.

        A replicated table's optimizer state has another layout, and would not load on another number of ranks.
        """
        return [kind for kind in super().sharding_types(compute_device_type) if kind != "data_parallel"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """Allow only the kernel that keeps tables in device memory.

        Otherwise the planner silently puts a table that fits no GPU in the host's memory, which is far slower.
        """
        return ["fused"]


class ShardedDlrm:
    def __init__(self, spec: PlannedSpec, devices: list[torch.device]) -> None:
        """Build and shard the model. `devices` lists every rank's device, in the order of the ranks."""
        dlrm = self._dlrm = DlrmSpec.of(spec)
        device = devices[dist.get_rank()]
        settings = {"lr": dlrm.learning_rate, "eps": _ADAGRAD_EPS}
        torch.manual_seed(dlrm.seed)
        whole = _unsharded(dlrm, device)
        # A copy, because TorchRec adds to it.
        apply_optimizer_in_backward(torch.optim.Adagrad, whole.model.sparse_arch.parameters(), dict(settings))
        sharders = [_Sharder()]
        self.module = DistributedModelParallel(
            whole, device=device, plan=_plan(whole, sharders, spec, devices), sharders=sharders
        )
        dense = KeyedOptimizerWrapper(
            dict(in_backward_optimizer_filter(self.module.named_parameters())),
            lambda weights: torch.optim.Adagrad(weights, **settings),
        )
        self.optimizer = CombinedOptimizer([self.module.fused_optimizer, dense])
        # It sends the next batch's ids to their tables while this one is computed.
        self.pipeline = TrainPipelineSparseDist(self.module, self.optimizer, device)

    def _tables(self) -> dict[str, Any]:
        weights = self.module.state_dict().items()
        return {name.split(".")[-2]: table for name, table in weights if ".embedding_bags." in name}

    def holders(self) -> dict[str, list[int]]:
        """Return, for each table, the ranks that hold a shard of it."""
        return {
            name: sorted({shard.placement.rank() for shard in table.metadata().shards_metadata})
            for name, table in self._tables().items()
        }

    @torch.no_grad()
    def fill_tables(self) -> None:
        """Initialize the tables with TorchRec's distribution, and with the same values however they are sharded."""
        for name, table in self._tables().items():
            for shard in table.local_shards():
                (top, left), part = shard.metadata.shard_offsets, shard.tensor
                columns = torch.arange(left, left + part.size(1), device=part.device)
                for start in range(0, len(part), _ROWS_AT_A_TIME):
                    block = part[start : start + _ROWS_AT_A_TIME]
                    rows = torch.arange(top + start, top + start + len(block), device=part.device)
                    values = noise.uniform(f"{self._dlrm.seed} {name}", rows, columns)
                    block.copy_((2 * values - 1) / table.metadata().size[0] ** 0.5)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def _state(self) -> dict[str, Any]:
        return {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}

    def save(self, folder: Path) -> None:
        checkpoint.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        """Load the weights and the optimizer state in place, from a checkpoint saved on any number of ranks."""
        checkpoint.load(self._state(), checkpoint_id=folder)


def _unsharded(dlrm: DlrmSpec, device: torch.device) -> DLRMTrain:
    tables = [
        EmbeddingBagConfig(rows, dlrm.embedding_dim, name=f"table_{index}", feature_names=[feature])
        for index, (rows, feature) in enumerate(zip(dlrm.table_rows, feature_names(dlrm), strict=True))
    ]
    return DLRMTrain(
        DLRM_DCN(
            EmbeddingBagCollection(tables, device=torch.device("meta")),
            dense_in_features=criteo.DENSE_FEATURES,
            dense_arch_layer_sizes=dlrm.dense_layers,
            over_arch_layer_sizes=dlrm.top_layers,
            dcn_num_layers=dlrm.dcn_layers,
            dcn_low_rank_dim=dlrm.dcn_rank,
            dense_device=device,
        )
    )


def _plan(whole: DLRMTrain, sharders: list[_Sharder], spec: PlannedSpec, devices: list[torch.device]) -> Any:
    """Have TorchRec's planner assign the tables' shards to the ranks. Raises `RunError` if they do not fit."""
    ranks, device = len(devices), devices[dist.get_rank()]
    # TorchRec warns that a `Topology` which is constructed directly will fail, but it works.
    logging.getLogger(Topology.__module__).setLevel(logging.ERROR)
    # By default the planner assumes that every GPU has 32 GiB.
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    topology = Topology(ranks, device.type, hbm_cap=memory, local_world_size=spec.placement.ranks_per_node)
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=DlrmSpec.of(spec).global_batch_size // ranks,
        storage_reservation=FixedPercentageStorageReservation(RESERVED_SHARE),
    )
    try:
        plan = planner.collective_plan(whole, sharders, dist.group.WORLD)
    except PlannerError as error:
        print(error)
        raise RunError("out of memory: the tables do not fit. Use more GPUs, or fewer dlrm.table_rows.") from None
    # The planner gives a node's ranks GPUs 0, 1, 2..., but under --gpus-per-task each rank sees its own as GPU 0.
    for tables in plan.plan.values():
        for table in tables.values():
            for shard in table.sharding_spec.shards:
                rank = shard.placement.rank()
                shard.placement = type(shard.placement)(f"rank:{rank}/{devices[rank]}")
    return plan
