"""Read Primus's configs by its own rules, without importing Primus or changing its files."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.memo import remembered
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.spec.yaml_files import SafeLoader, read_bounded
from batchyard.training.primus.settings import PrimusSpec

BACKENDS = ("megatron", "torchtitan")
STEPS_KEY = {"megatron": "train_iters", "torchtitan": "training.steps"}
_REHEARSED_STEPS = 5
_LITERALS = {"true": True, "false": False, "null": None}
_TRAINER = "modules.pre_trainer"
_VARIABLE = re.compile(r"\$\{([^:{}]+)(?::([^}]*))?\}")


def locate(spec: Spec) -> keys.Tree:
    """Read the config into the spec, take the backend from it, make the paths absolute, and shorten a rehearsal."""
    primus = PrimusSpec.of(spec)
    path = absolute(primus.path) if primus.path else None
    changes: keys.Tree = {"path": path and str(path)}
    if primus.config and primus.content is None and (file := _find(primus.config, path)):
        changes |= {"config": str(file), "content": read_config(file)}
    framework = keys.get(changes.get("content", primus.content), f"{_TRAINER}.framework")
    backend = changes["backend"] = primus.backend or (framework if framework in BACKENDS else None)
    if spec.rehearse and backend:
        changes["options"] = keys.with_value(primus.options, STEPS_KEY[backend], _REHEARSED_STEPS)
    return {"primus": primus.model_copy(update=changes)}


def _find(name: str, checkout: Path | None) -> Path | None:
    places = [absolute(name), *([checkout / name] if checkout else [])]
    return next(filter(os.path.isfile, places), None)


@remembered
def read_config(file: Path, extending: tuple[Path, ...] = ()) -> keys.Tree:
    """Read a config, and merge in the files that it `extends`. `${NAME:default}` is left for Primus to fill in."""

    def refusal(reason: str) -> Refused:
        return Refused(Problem("primus.config", None, f"{file} {reason}"))

    if file.resolve() in extending:
        raise refusal("extends itself")
    try:
        # YAML 1.1, as in Primus, where `1e-4` is text.
        content = yaml.load(read_bounded(file), SafeLoader)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise refusal(f"is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise refusal("holds no keys")
    bases, merged = content.pop("extends", None) or [], keys.Tree()
    for base in bases if isinstance(bases, list) else [bases]:
        name = str(_filled_in(base, os.environ))
        merged = keys.merged(merged, read_config(file.parent / name, (*extending, file.resolve())))
    return keys.merged(merged, content)


def _filled_in(value: Any, variables: Mapping[str, str]) -> Any:
    """Substitute `${NAME}` and `${NAME:default}` in a value or a tree, and convert the result's type as Primus does."""
    if isinstance(value, dict):
        return {name: _filled_in(item, variables) for name, item in value.items()}
    if not isinstance(value, str) or not _VARIABLE.search(value):
        return None if value == "null" else value
    text = _VARIABLE.sub(lambda match: variables.get(match[1], match[0] if match[2] is None else match[2]), value)
    return int(text) if re.fullmatch(r"-?\d+", text) else _LITERALS.get(text.lower(), text)


def total_steps(primus: PrimusSpec, settings: keys.Tree) -> int | None:
    steps = keys.get(settings, STEPS_KEY[primus.backend]) if primus.backend else None
    return steps if isinstance(steps, int) else None


def job_variables(spec: PlannedSpec) -> dict[str, str]:
    """Return the environment variables that the spec sets in the job: the site's, the queue's and its own."""
    queue = spec.placement.queue
    return spec.cluster.env | (queue.env if queue else {}) | spec.env


def variables_named(primus: PrimusSpec) -> dict[str, bool]:
    """Return each environment variable that the config reads, and whether every use of it has a default."""
    uses = list(_VARIABLE.finditer(str(with_options(primus))))
    return {use[1]: True for use in uses} | {use[1]: False for use in uses if use[2] is None}


def trainer_of(primus: PrimusSpec) -> keys.Tree | None:
    """Return the config's `modules.pre_trainer` section, or None if it has none."""
    trainer = keys.get(primus.content, _TRAINER)
    return trainer if isinstance(trainer, dict) else None


def with_options(primus: PrimusSpec) -> keys.Tree:
    """Return the config with `primus.options` merged into its overrides.

    They go into the file because Primus's command line would leave a number such as 1e-4 as text.
    """
    return keys.with_value(primus.content, f"{_TRAINER}.overrides", _nested(primus.options))


def _nested(options: keys.Tree) -> keys.Tree:
    return functools.reduce(lambda tree, leaf: keys.with_value(tree, *leaf), keys.leaves(options), keys.Tree())


def settings_before_options(spec: PlannedSpec) -> keys.Tree | None:
    """Return the trainer's settings from Primus's presets and the config, or None without a checkout and a config."""
    primus, variables = PrimusSpec.of(spec), {**os.environ, **job_variables(spec)}
    if not (primus.path and primus.backend and (trainer := _filled_in(trainer_of(primus), variables))):
        return None
    presets = Path(primus.path) / "primus" / "configs"
    module, model = (
        _filled_in(_preset(presets / kind / primus.backend, key, trainer.get(key)), variables)
        for kind, key in (("modules", "config"), ("models", "model"))
    )
    # A key that both presets have keeps the module's value.
    return keys.merged(model | module, trainer.get("overrides") or {})


def _preset(folder: Path, key: str, name: object) -> keys.Tree:
    file = folder / (str(name) if str(name).endswith((".yaml", ".yml")) else f"{name}.yaml")
    if not os.path.isfile(file):  # noqa: PTH113
        fix = nearest(file.name, (path.name for path in folder.glob("*.yaml")))
        raise Refused(Problem("primus.config", None, f"its {key} is {name}, which is not in {folder}", fix))
    return read_config(file)


def settings_of(spec: PlannedSpec) -> keys.Tree:
    """Return the settings that the backend will get, including `primus.options`, as far as they are known here."""
    variables = {**os.environ, **job_variables(spec)}
    return keys.merged(settings_before_options(spec) or {}, _filled_in(_nested(PrimusSpec.of(spec).options), variables))
