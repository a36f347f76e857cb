"""The `dlrm` section of a spec: the model's size, its data and its training. The defaults fit a CPU."""

from typing import Annotated, Literal

from pydantic import Field

from batchyard.spec.section import Count, Positive, Text, Whole
from batchyard.spec.settings import Settings

Sizes = Annotated[list[Count], Field(min_length=1)]


class DlrmSpec(Settings):
    FILES = ("path",)
    FINGERPRINTED = {"path": "criteo"}

    table_rows: Sizes = [1000] * 26
    """The number of rows in each embedding table. There is one table for each sparse feature."""
    multi_hot: Sizes = [3, 2, 1, 2] + [1] * 22
    """How many rows of each table one record looks up."""
    embedding_dim: Count = 8
    """The width of every table."""
    dense_layers: Sizes = [32, 8]
    """The layer widths of the bottom MLP, for the dense features. The last must equal `embedding_dim`."""
    top_layers: Sizes = [64, 32, 1]
    """The layer widths of the top MLP. The last must be 1."""
    dcn_layers: Count = 2
    """The number of layers in the cross network."""
    dcn_rank: Count = 16
    """The rank of the cross network's low-rank layers."""

    path: Text | None = None
    """A folder with Criteo's days as `.npy` files. Without it, the records are synthetic."""
    validation_records: Count = 4096
    """How many records are scored before and after training."""

    precision: Literal["fp32", "tf32"] = "fp32"
    """The precision of matrix products. A device without TF32, such as a CPU, always uses fp32."""
    global_batch_size: Count = 512
    """Records in a step, over all ranks."""
    max_steps: Count = 200
    """How many steps are trained."""
    learning_rate: Positive = 0.02
    """Adagrad's learning rate after the warm-up."""
    warmup_steps: Whole = 0
    """How many steps the learning rate's linear warm-up lasts."""
    decay_start: Whole = 0
    """The step at which the learning rate's quadratic decay begins."""
    decay_steps: Whole = 0
    """How many steps the decay lasts. With 0 there is none."""
    logging_steps: Count = 10
    """How many steps are timed together, to synchronize with the device less often. The first group is not timed."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """The seed of the initial weights and of the synthetic records."""

    def scored_on(self) -> dict[str, object]:
        # Synthetic records depend on the seed and on the tables' sizes.
        drawn = set() if self.path else {"seed", "table_rows", "multi_hot"}
        return self.model_dump(include={"validation_records", *drawn})
