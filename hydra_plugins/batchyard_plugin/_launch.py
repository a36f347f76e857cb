"""Submit the points of another Hydra app's sweep as batchyard runs."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import cloudpickle
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from batchyard.console.messages import print_problems
from batchyard.launch import hydra_action
from batchyard.launch.compose.overrides import Typed, count_points
from batchyard.launch.compose.sweep import parse_overrides, refuse_too_many
from batchyard.launch.control.carry_out import carry_out
from batchyard.launch.plan.identity import run_id
from batchyard.launch.plan.planned import Plan, PlannedRun
from batchyard.launch.plan.planner import Planner
from batchyard.launch.plan.submission import checked_submission
from batchyard.launch.status import Status
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.memo import remembering
from hydra_plugins.batchyard_plugin._options import as_settings, in_launcher_terms


@contextlib.contextmanager
def plain_refusals() -> Iterator[None]:
    """Print a refusal in terms of the launcher's options, and exit. Hydra would print a traceback."""
    try:
        yield
    except Refused as refusal:
        reworded = (
            dataclasses.replace(problem, key=in_launcher_terms(problem.key), fix=in_launcher_terms(problem.fix))
            for problem in refusal.problems
        )
        print_problems(reworded, overrule="\"hydra.launcher.settings=['skip_checks=[NAME]']\"")
        sys.exit(2)


def check_size(overrides: Sequence[Override], limit: int) -> None:
    counts = {override.get_key_element(): count_points(override) for override in overrides}
    refuse_too_many(math.prod(counts.values()), limit, "hydra.sweeper.max_points")


class Batch:
    def __init__(self, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._loader = cast(ConfigLoaderImpl, hydra_context.config_loader)
        self._task_function, self._config, self._planner = task_function, config, Planner()
        self._parse = functools.cache(OverridesParser.create().parse_override)
        # This repository also has the groups that hydra.searchpath adds.
        _, repository = self._loader._parse_overrides_and_create_caching_repo(
            config.hydra.job.config_name, list(config.hydra.overrides.hydra)
        )
        self._is_group = functools.cache(repository.group_exists)
        # One composed config for each set of groups, and a copy of it on which values are tried.
        self._bases: dict[tuple[str, ...], DictConfig] = {}
        self._trials: dict[tuple[str, ...], tuple[DictConfig, set[str]]] = {}
        self._trees: dict[str, keys.Tree] = {}
        self._options = functools.cache(lambda groups: _launcher_options(self._bases[groups]))
        raw_options = str(OmegaConf.to_container(config.hydra.launcher))
        self._options_follow_values = bool(re.search(r"\$\{(?!hydra[.:])", raw_options))
        folder = Path(config.hydra.launcher.submitit_folder.replace("%j", "")).absolute()
        self._payload_file = folder / f"payload-{os.urandom(5).hex()}.pkl"

    @remembering()
    def launch(self, points: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        plan, is_tuning = Plan(), not re.search(r"\.(Basic|Batchyard)Sweeper$", self._config.hydra.sweeper._target_)
        for number, overrides in enumerate(points, first_number):
            try:
                self._add(plan, number, overrides, is_tuning)
            except Refused as refusal:
                plan.problems += refusal.problems
        submission = checked_submission(plan)
        if not plan.runs[0].spec.dry_run:
            self._write_payload()
        final = carry_out(submission, may_run_here=False)
        if is_tuning and final is None:
            # A dry run has no results to tune by.
            sys.exit(0)
        return [_returned(status, overrides) for status, overrides in zip(final, points, strict=True)] if final else []

    def _add(self, plan: Plan, number: int, overrides: Sequence[str], is_tuning: bool) -> None:
        groups = tuple(text for text in overrides if self._needs_composing(text))
        values = [text for text in overrides if text not in groups]
        self._check_overrides(groups, values)
        options = self._options(groups)
        if self._options_follow_values:
            options = _launcher_options(hydra_action.with_values(self._bases[groups], values))
        if is_tuning and options["wait"] is False:
            raise Refused(
                Problem("hydra.launcher.wait", "false", "a tuning sweeper needs the results", "Leave it out.")
            )
        params = {"payload": str(self._payload_file), "groups": list(groups), "values": values, "number": number}
        wait = True if is_tuning else options["wait"]
        if spec := self._planner.spec_of(self._tree(options) | {"params": params, "wait": wait}, plan.problems):
            plan.runs.append(PlannedRun(run_id(spec), spec, " ".join(overrides)))

    def _needs_composing(self, text: str) -> bool:
        """Tell whether an override chooses a group, or is a Hydra setting, which hydra.sweeper.params can sweep."""
        override = self._parse(text)
        is_choice = self._is_group(override.key_or_group) and not isinstance(override.value(), dict)
        return is_choice or override.is_hydra_override()

    def _check_overrides(self, groups: tuple[str, ...], values: list[str]) -> None:
        """Apply each distinct override once, to find a wrong key or type without composing every point."""
        text = " ".join(groups)
        try:
            if is_first := groups not in self._bases:
                self._bases[groups] = self._loader.load_sweep_config(self._config, list(groups))
                self._trials[groups] = (copy.deepcopy(self._bases[groups]), set())
            trial, tried = self._trials[groups]
            for text in values:
                override = self._parse(text)
                if text not in tried and (is_first or override.type == OverrideType.CHANGE):
                    tried.add(text)
                    ConfigLoaderImpl._apply_overrides_to_config([override], trial)
        except HydraException as error:
            cause = str(error.__cause__ or error.__context__ or "").partition("\n")[0]
            fix = nearest(text.rpartition("=")[2], getattr(error, "options", None) or [])
            raise Refused(
                Problem(text, None, f"{str(error).splitlines()[0].rstrip('.')}. {cause}".strip(), fix)
            ) from None

    def _tree(self, options: dict[str, Any]) -> keys.Tree:
        if (key := str(options)) not in self._trees:
            composer = self._planner.composer
            point = {name: _as_typed(value) for name, value in as_settings(options).items()}
            for name, axis in parse_overrides(options["settings"], composer).items():
                if axis.count != 1:
                    raise Refused(Problem("hydra.launcher.settings", name, "takes one value, not a sweep"))
                point[name] = axis.first
            action = {"name": "hydra", "run": f"{hydra_action.__name__}:run", "code": str(_code_folder())}
            self._trees[key] = composer.compose(point) | {"action": action, "experiment": options["name"]}
        return self._trees[key]

    def _write_payload(self) -> None:
        self._payload_file.parent.mkdir(parents=True, exist_ok=True)
        if "mode" in (sweep := self._config.hydra.sweep):
            # As hydra-submitit-launcher does.
            Path(sweep.dir).mkdir(parents=True, exist_ok=True)
            Path(sweep.dir).chmod(int(str(sweep.mode), 8))
        with self._payload_file.open("wb") as file:
            # The paths are pickled first and separately, since unpickling the rest imports the app's modules.
            pickle.dump((str(_code_folder()), [str(Path(entry).absolute()) for entry in sys.path]), file)
            cloudpickle.dump((Singleton.get_state(), self._task_function, self._bases), file)


def _as_typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    return Typed(value) if isinstance(value, str) else value


def _launcher_options(config: DictConfig) -> Any:
    return OmegaConf.to_container(config.hydra.launcher, resolve=True)


def _code_folder() -> Path:
    """Return the app's project folder: the current folder if it holds the script, or else the script's own."""
    script = Path(getattr(sys.modules["__main__"], "__file__", "main.py")).absolute()
    is_installed = script.is_relative_to(sys.prefix)
    return Path.cwd() if is_installed or script.is_relative_to(Path.cwd()) else script.parent


def _returned(status: Status, overrides: Sequence[str]) -> JobReturn:
    if status.state == "completed":
        return hydra_action.read_return(status.run)
    error = RuntimeError(f"{status.id} {status.state}: {status.reason}")
    return JobReturn(overrides=list(overrides), status=JobStatus.FAILED, _return_value=error)
