"""Find a model's context length, and check that a spec stays within it."""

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
    # A run of format 1 goes on as it began.
    if tokens and shape and shape.positions and tokens > shape.positions and spec.format_version > 1:
        yield Problem(key, tokens, f"the model has {shape.positions} positions", "Lower it.", "positions")


def usable_positions(spec: PlannedSpec) -> int | None:
    """Return the most tokens that an example may have, in a worker. None where nothing limits them."""
    if "positions" in spec.skip_checks:
        return None
    source = ModelSource(spec)
    if folder := source.weights_folder:
        config = files.read_json(folder / "config.json")
    else:
        import transformers

        name, revision = source.weights
        config = transformers.PretrainedConfig.get_config_dict(name, revision=revision)[0]
    return positions_in(config or {})
