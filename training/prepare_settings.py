"""What `action=prepare` makes, and whether a training run has it done first."""

from typing import Any, Literal

from batchyard.spec.errors import Problem, Refused
from batchyard.spec.section import Count, Duration, Text
from batchyard.spec.settings import Settings
from batchyard.spec.spec import PlannedSpec


class PrepareSpec(Settings):
    """With `merge` or `quantize` it saves a model; otherwise it tokenizes."""

    OUTSIDE_ID = ("ahead", "account", "partition", "qos", "cpus", "time")

    merge: bool = False
    """Merge the adapter that `model.name` names into its base model."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Save a quantized copy of the model."""

    ahead: bool = False
    """Tokenize in a job with no GPU, which the training job waits for."""
    account: Text | None = None
    """That job's, where it differs."""
    partition: Text | None = None
    """That job's."""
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
        if not self.ahead or spec.cluster.scheduler == "local" or spec.rehearse or self in spec.own_sections:
            return None
        if "data" not in spec.action.reads or spec.action.ignores("trainer"):
            raise Refused(Problem("prepare.ahead", "true", f"action={spec.action.name} has no tokens to prepare"))
        return {
            **spec.model_dump(include={"data", "prompt"}),
            "action": "prepare",
            "model": spec.model.model_dump(include={"name", "revision", "tokenizer"}),
            "cluster": {"account": self.account or spec.cluster.account, "partition": self.partition, "qos": self.qos},
            "resources": {"gpus_per_node": 0, "cpus_per_rank": self.cpus, "time": self.time},
        }
