"""Pin a run's model, base and tokenizer: a folder by its content, and a Hub repository by its commit."""

from dataclasses import dataclass
from pathlib import Path

from batchyard.models import adapters, fingerprints, format_1, hub, locate
from batchyard.models.source import folder_of, sample_like
from batchyard.runs.folder import Root
from batchyard.slurm import commands
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.model import ModelSpec, split_step
from batchyard.spec.spec import Spec


@dataclass(frozen=True)
class _Setting:
    """All that pinning depends on besides the model, which the points of a sweep share."""

    root: str
    remember: bool
    internet: bool
    # Whether the run may go ahead with a model that this machine's cache lacks.
    is_cache_overruled: bool


@dataclass(frozen=True)
class _Pins:
    revision: str | None
    fingerprints: dict[str, str]
    # Hub ids whose commit cannot be found out.
    unknown: list[str]


def pin(model: ModelSpec, spec: Spec, root: str, problems: list[Problem]) -> tuple[ModelSpec, dict[str, str]]:
    """Return a located model with its commit as `revision`, and the fingerprints that join the run's id."""
    if not all(section.loads_model() for section in spec.own_sections) and locate.is_hub_id(model.name or ""):
        # That is only what a running server calls its model.
        return model, {}
    setting = _Setting(root, not spec.dry_run, spec.cluster.internet, "offline" in spec.skip_checks)
    pins = _pins(model.name, model.revision, model.tokenizer, setting)
    for name in pins.unknown:
        if spec.dry_run:
            reason = f"The id, as the commit of {name} is not known here"
            problems.append(Problem("", None, reason, check="model", level="unchecked"))
        elif setting.is_cache_overruled and not setting.internet and "model" not in spec.skip_checks:
            reason = f"The commit of {name} is not in this machine's cache, and the Hub does not tell it"
            fix = f"Run `hf download {name}` first, or give a model's whole commit as model.revision."
            problems.append(Problem("", None, reason, fix, "model"))
    return model.model_copy(update={"revision": pins.revision}), pins.fingerprints


@remembered
def _pins(name: str | None, revision: str | None, tokenizer: str | None, setting: _Setting) -> _Pins:
    root, remember = setting.root, setting.remember
    found: dict[str, str | None] = {}
    unknown = []

    def commit_of(name: str, revision: str | None) -> str | None:
        if (commit := _commit(name, revision, setting)) is None:
            unknown.append(name)
        return commit

    if name and _is_on_hub(name, root):
        revision = commit_of(name, revision) or (None if revision == "main" else revision)
    else:
        revision, found["model"] = None, name and _own_fingerprint(name, setting)

    if name and (folder := folder_of(name, root, revision)) and (base := locate.base_here(folder)):
        # What an adapter records of its base is part of its own content, and so counts already.
        recorded = adapters.trained_on(folder)
        if Path(base).is_absolute():
            if recorded.fingerprint is None or format_1.is_sampled(recorded.fingerprint):
                found["base"] = fingerprints.of_model(Path(base), root, remember=remember)
        elif (commit := commit_of(base, recorded.revision)) != recorded.revision:
            found["base"] = commit

    if tokenizer and _is_on_hub(tokenizer, root):
        found["tokenizer"] = commit_of(tokenizer, None)
    elif tokenizer and (folder := folder_of(tokenizer, root)):
        found["tokenizer"] = fingerprints.of_tokenizer(folder, root, remember=remember)
    return _Pins(revision, {key: value for key, value in found.items() if value}, unknown)


def _is_on_hub(name: str, root: str) -> bool:
    return locate.is_hub_id(name) and not locate.source_run(name, Root(Path(root)))


def _own_fingerprint(name: str, setting: _Setting) -> str | None:
    """Fingerprint a local model. None if it is as its run saved it: a follow-up gets its id before it exists."""
    run = locate.source_run(name, Root(Path(setting.root)))
    if run and split_step(name)[1] is not None:
        # A checkpoint has checksums of its own.
        return None
    folder = run.model_dir if run else Path(name)
    if not (folder.is_absolute() and folder.is_dir()):
        return None
    found = fingerprints.of_model(folder, setting.root, remember=setting.remember)
    return None if run and found == fingerprints.recorded_model(run) else found


def _commit(name: str, revision: str | None, setting: _Setting) -> str | None:
    """Return a Hub model's commit, from the cache if it can. A download is cached, so the answer stays the same."""
    if folder_of(name, setting.root, revision) is None and _may_ask(name, revision, setting):
        hub.download_config(name, revision)
    commit = folder.name if (folder := folder_of(name, setting.root, revision)) else revision
    return commit if locate.is_commit(commit) else None


def _may_ask(name: str, revision: str | None, setting: _Setting) -> bool:
    # Away from the site its cache cannot be seen, and the config is enough to tell whether the model fits.
    needs_config = not commands.is_installed() and not sample_like(name)
    return setting.internet or ((needs_config or setting.is_cache_overruled) and hub.answers(name, revision))
