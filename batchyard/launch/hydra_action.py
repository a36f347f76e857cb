"""The action behind `hydra/launcher=batchyard`, which runs one point of another Hydra app's sweep."""

import copy
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import cloudpickle
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

import batchyard
from batchyard.runs.context import Context
from batchyard.runs.folder import Run
from batchyard.spec.errors import Interrupted
from batchyard.spec.spec import PlannedSpec

_RETURN_FILE = "hydra_return.pkl"


def with_values(base: DictConfig, values: Sequence[str]) -> DictConfig:
    """Return the config that Hydra would have composed, had it been given these overrides too."""
    config, parser = copy.deepcopy(base), OverridesParser.create()
    OmegaConf.copy_cache(base, config)
    ConfigLoaderImpl._apply_overrides_to_config(parser.parse_overrides(list(values)), config)
    config.hydra.overrides.task.extend(values)
    naming = config.hydra.job.config.override_dirname
    overrides = parser.parse_overrides([node._value() for node in config.hydra.overrides.task._content])
    config.hydra.job.override_dirname = get_overrides_dirname(
        overrides, naming.exclude_keys, naming.item_sep, naming.kv_sep
    )
    return config


def run(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    with Path(spec.params["payload"]).open("rb") as file:
        _import_from_snapshot(*pickle.load(file))
        state, task_function, bases = pickle.load(file)
    Singleton.set_state(state)
    setup_globals()
    config = with_values(bases[tuple(spec.params["groups"])], spec.params["values"])
    with open_dict(config.hydra.job):
        config.hydra.job.id = (context.attempt.job() or {"id": context.run.id})["id"]
        config.hydra.job.num = spec.params["number"]

    def leave(number: int, frame: FrameType | None) -> None:
        context.saved(context.attempt.number)
        raise Interrupted

    if spec.recovery.max_requeues:
        # max_num_timeout says that the app goes on from checkpoints of its own. It may install its own handler.
        signal.signal(signal.SIGUSR2, leave)
    hydra_context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    returned = run_job(task_function, config, "hydra.sweep.dir", "hydra.sweep.subdir", hydra_context)
    if returned.status == JobStatus.FAILED:
        raise returned._return_value
    if context.rank == 0:
        (context.run_dir / _RETURN_FILE).write_bytes(cloudpickle.dumps(returned))
    value = returned.return_value
    return {"value": value} if isinstance(value, int | float) else {}


def _import_from_snapshot(code_folder: str, app_path: list[str]) -> None:
    """Add the app's own `sys.path` to this process's, with its project's folders replaced by their copies."""
    copies = Path(batchyard.__file__).parents[1] / "user"
    for entry in reversed(app_path):
        copied = copies / os.path.relpath(entry, code_folder)
        if Path(entry).is_relative_to(code_folder) and copied.is_dir():
            sys.path.insert(1, str(copied))
        elif entry not in sys.path:
            sys.path.append(entry)


def read_return(run: Run) -> JobReturn:
    return pickle.loads((run.dir / _RETURN_FILE).read_bytes())
