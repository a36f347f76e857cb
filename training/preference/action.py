"""The `preference` action."""

import functools
from typing import Any

from batchyard.hpc_tech import devices
from batchyard.runs.context import Context
from batchyard.spec.spec import PlannedSpec
from batchyard.training.action import train_with
from batchyard.training.preference.losses import loss_of
from batchyard.training.preference.settings import PreferenceSpec
from batchyard.training.preference.trainer import PreferenceTrainer


def prefer(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    context.begin("starting")
    device = devices.connect(spec, context)
    loss = loss_of(PreferenceSpec.of(spec), device)
    return train_with(functools.partial(PreferenceTrainer, loss=loss), spec, context, device)
