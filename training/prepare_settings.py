"""What `action=prepare` makes, and whether a training run has it done first."""

from typing import Any, Literal

from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.section import Count, Duration, Text
from batchyard.spec.settings import Settings
from batchyard.spec.spec import PlannedSpec

_READS_TOKENS = ("batchyard.training.action:train", "batchyard.training.preference.action:prefer")


class PrepareSpec(Settings):
    """With `merge` or `quantize` it saves a model; otherwise it tokenizes."""

    OUTSIDE_ID = ("ahead", "account", "partition", "qos", "cpus", "time")

    merge: bool = False
    """Merge the adapter that `model.name` names into its base model."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Save a quantized copy of the model."""

    ahead: bool | None = None
    """Tokenize in a job with no GPU, which the training job waits for. Unset, it is on for over 200 MB of data."""
    account: Text | None = None
    """That job's, where it differs."""
    partition: Text | None = None
    """That job's. Unset, it is the site's partition without GPUs, if its profile has one."""
    qos: Text | None = None
    """That job's."""
    cpus: Count = 4
    """That job's cores."""
    time: Duration = "1h"
    """That job's limit."""

    @property
    def saves_model(self) -> bool:
        return self.merge or self.quantize is not None

    def needed_extras(self) -> set[str]:
        return {"qlora"} if self.quantize else set()

    def leaves_output(self) -> bool:
        return self.saves_model

    def run_ahead(self, spec: PlannedSpec) -> dict[str, Any] | None:
        """Give the run that tokenizes. It has only what decides the tokens, so a sweep's points share it."""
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
    """Whether GPUs would wait while a corpus is tokenized of which the checks saw only a sample."""
    if spec.action.run not in _READS_TOKENS or not spec.placement.gpus_per_node or "data" not in spec.fingerprints:
        return False
    from batchyard.data_tools.sizes import is_large

    return is_large(spec.data, spec.root)


def _cpu_partition(cluster: ClusterSpec) -> str | None:
    return next((queue.partition for queue in cluster.queues if queue.node and not queue.node.gpus), None)
