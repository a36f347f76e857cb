"""DLRM v2: its size, data and training. The defaults fit a CPU."""

from typing import Annotated, Literal

from pydantic import Field

from batchyard.spec.section import Count, Positive, Text, Whole
from batchyard.spec.settings import Settings

Sizes = Annotated[list[Count], Field(min_length=1)]


class DlrmSpec(Settings):
    FILES = ("path",)
    FINGERPRINTED = {"path": "criteo"}

    table_rows: Sizes = [1000] * 26
    """One embedding table for each sparse feature."""
    multi_hot: Sizes = [3, 2, 1, 2] + [1] * 22
    """How many rows of each table a record names."""
    embedding_dim: Count = 8
    """The width of every table."""
    dense_layers: Sizes = [32, 8]
    """They end in `embedding_dim`."""
    top_layers: Sizes = [64, 32, 1]
    """They end in 1."""
    dcn_layers: Count = 2
    """Of the cross network."""
    dcn_rank: Count = 16
    """Of the cross network."""

    path: Text | None = None
    """A folder of Criteo's days in binary form. Without it, records are synthetic."""
    validation_records: Count = 4096
    """Scored before and after training."""

    precision: Literal["fp32", "tf32"] = "fp32"
    """A CPU runs fp32 either way."""
    global_batch_size: Count = 512
    """Records in a step, over all ranks."""
    max_steps: Count = 200
    """How many steps are trained."""
    learning_rate: Positive = 0.02
    """After the warm-up."""
    warmup_steps: Whole = 0
    """Of a linear warm-up."""
    decay_start: Whole = 0
    """The step at which a quadratic decay begins."""
    decay_steps: Whole = 0
    """How long it lasts."""
    logging_steps: Count = 10
    """Steps are timed this many at a time, so that the device is seldom waited for. The first ones warm it up."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """For the weights and the records."""

    def scored_on(self) -> dict[str, object]:
        # Without a file, the records are drawn from the seed, for these tables.
        drawn = set() if self.path else {"seed", "table_rows", "multi_hot"}
        return self.model_dump(include={"validation_records", *drawn})
