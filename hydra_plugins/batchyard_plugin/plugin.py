"""`hydra/launcher=batchyard` and `hydra/sweeper=batchyard`.

Hydra imports this module in every app, so the work is in `_launch`, which it does not scan.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins import launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class LauncherConf:
    _target_: str = f"{__name__}.BatchyardLauncher"
    cluster: str = "slurm"
    root: str | None = None
    budget: float | None = None
    dry_run: bool = False
    # By default only a tuning sweeper waits, since it needs the results.
    wait: bool | None = None
    # Any other batchyard setting, as KEY=VALUE.
    settings: list[str] = field(default_factory=list)

    # hydra-submitit-launcher's options. One left at None follows the site.
    submitit_folder: str = "${hydra.sweep.dir}/.batchyard"
    name: str = "${hydra.job.name}"
    timeout_min: int | None = None
    nodes: int = 1
    tasks_per_node: int = 1
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    gres: str | None = None
    mem_gb: int | None = None
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    comment: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    signal_delay_s: int = 120
    max_num_timeout: int = 0
    array_parallelism: int | None = None
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    setup: list[str] | None = None
    # Accepted for compatibility only: a rank always has one log.
    stderr_to_stdout: bool = True


@dataclass
class SweeperConf:
    _target_: str = f"{__name__}.BatchyardSweeper"
    max_batch_size: int | None = None
    params: dict[str, str] | None = None
    max_points: int = 20_000


class BatchyardLauncher(launcher.Launcher):
    def __init__(self, **options: Any) -> None:
        """Ignore the options. They are read from each point's config instead, so that they can follow swept values."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._app = (hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from hydra_plugins.batchyard_plugin import _launch

        with _launch.plain_refusals():
            return _launch.Batch(*self._app).launch(job_overrides, initial_job_idx)


class BatchyardSweeper(basic_sweeper.BasicSweeper):
    def __init__(self, max_batch_size: int | None, params: dict[str, str] | None, max_points: int) -> None:
        super().__init__(max_batch_size, params)
        self._max_points = max_points

    def split_arguments(self, overrides: Any, max_batch_size: int | None) -> Any:  # type: ignore[override]
        from hydra_plugins.batchyard_plugin import _launch

        with _launch.plain_refusals():
            _launch.check_size(overrides, self._max_points)
        return super().split_arguments(overrides, max_batch_size)

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        # Hydra composes every point here. batchyard's launcher checks them with one composition for each set of groups.
        if not isinstance(self.launcher, BatchyardLauncher):
            super().validate_batch_is_legal(batch)


ConfigStore.instance().store(group="hydra/launcher", name="batchyard", node=LauncherConf, provider="batchyard")
ConfigStore.instance().store(group="hydra/sweeper", name="batchyard", node=SweeperConf, provider="batchyard")
