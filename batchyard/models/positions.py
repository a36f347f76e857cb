"""How many positions a model has, and the check that a spec stays within them."""

from collections.abc import Iterator

from batchyard.models.checks import model_shape
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec


def check_positions(spec: PlannedSpec, key: str, tokens: int | None) -> Iterator[Problem]:
    """Refuse more tokens than the model was trained for. Rotary positions would take them, and give nonsense."""
    shape = model_shape(spec)
    if tokens and shape and shape.positions and tokens > shape.positions:
        yield Problem(key, tokens, f"the model has {shape.positions} positions", "Lower it.", "positions")
