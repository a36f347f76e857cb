"""How many positions a model has, and the check that a spec stays within them."""

from collections.abc import Iterator

from batchyard.models.checks import model_shape
from batchyard.models.shape import positions_in
from batchyard.models.source import ModelSource
from batchyard.runs import files
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec


def check_positions(spec: PlannedSpec, key: str, tokens: int | None) -> Iterator[Problem]:
    """Refuse more tokens than the model was trained for. Rotary positions would take them, and give nonsense."""
    shape = model_shape(spec)
    if tokens and shape and shape.positions and tokens > shape.positions:
        yield Problem(key, tokens, f"the model has {shape.positions} positions", "Lower it.", "positions")


def with_max_length(spec: PlannedSpec) -> PlannedSpec:
    """Give the spec with an unset `data.max_length` at the model's positions. Running text keeps its blocks."""
    if spec.data.max_length or spec.data.task == "text" or "positions" in spec.skip_checks:
        return spec
    source = ModelSource(spec)
    if folder := source.weights_folder:
        config = files.read_json(folder / "config.json")
    else:
        import transformers

        name, revision = source.weights
        config = transformers.PretrainedConfig.get_config_dict(name, revision=revision)[0]
    return spec.model_copy(update={"data": spec.data.model_copy(update={"max_length": positions_in(config or {})})})
