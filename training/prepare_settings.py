"""The `prepare` keys: what `action=prepare` makes, and whether a training run tokenizes in a job of its own."""

from typing import Any, Literal

from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.section import Count, Duration, Text
from batchyard.spec.settings import Settings
from batchyard.spec.spec import PlannedSpec

_READS_TOKENS = ("batchyard.training.action:train", "batchyard.training.preference.action:prefer")


class PrepareSpec(Settings):
    """With `merge` or `quantize`, `action=prepare` saves a model. Otherwise it tokenizes the data."""

    OUTSIDE_ID = ("ahead", "account", "partition", "qos", "cpus", "time")

    merge: bool = False
    """Merge the adapter that `model.name` names into its base model."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Save a quantized copy of the model."""

    ahead: bool | None = None
    """Tokenize in a job with no GPU, which the training job waits for. Unset, it is on for over 200 MB of data."""
    account: Text | None = None
    """The account of the tokenizing job, if it is not `cluster.account`."""
    partition: Text | None = None
    """The partition of the tokenizing job. Unset, it is the site's partition without GPUs, if its profile has one."""
    qos: Text | None = None
    """The QoS of the tokenizing job."""
    cpus: Count = 4
    """The number of cores of the tokenizing job."""
    time: Duration = "1h"
    """The time limit of the tokenizing job."""

    @property
    def saves_model(self) -> bool:
        return self.merge or self.quantize is not None

    def needed_extras(self) -> set[str]:
        return {"qlora"} if self.quantize else set()

    def leaves_output(self) -> bool:
        return self.saves_model

    def run_ahead(self, spec: PlannedSpec) -> dict[str, Any] | None:
        """Return the config of the run that tokenizes ahead of `spec`, or None if there is to be none.

        It holds only what decides the tokens, so that the runs of a sweep share it.
        """
        if spec.cluster.scheduler == "local" or spec.rehearse or self in spec.own_sections:
            return None
        if not (_is_worth_a_job(spec) if self.ahead is None else self.ahead):
            return None
        if "data" not in spec.action.reads or spec.action.ignores("trainer"):
            raise Refused(Problem("prepare.ahead", "true", f"action={spec.action.name} has no tokens to prepare"))
        partition = self.partition or (None if self.qos else _cpu_partition(spec.cluster))
        return {
            **spec.model_dump(include={"data", "prompt"}),
            "action": "prepare",
            "model": spec.model.model_dump(include={"name", "revision", "tokenizer"}),
            "cluster": {"account": self.account or spec.cluster.account, "partition": partition, "qos": self.qos},
            "resources": {"gpus_per_node": 0, "cpus_per_rank": self.cpus, "time": self.time},
        }


def _is_worth_a_job(spec: PlannedSpec) -> bool:
    """Return whether GPUs would sit idle while a large corpus is tokenized."""
    if spec.action.run not in _READS_TOKENS or not spec.placement.gpus_per_node or "data" not in spec.fingerprints:
        return False
    from batchyard.data_tools.sizes import is_large

    return is_large(spec.data, spec.root)


def _cpu_partition(cluster: ClusterSpec) -> str | None:
    return next((queue.partition for queue in cluster.queues if queue.node and not queue.node.gpus), None)
