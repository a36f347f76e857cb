"""Copy runs from a site to this machine."""

from collections.abc import Sequence
from pathlib import Path

from batchyard.console.messages import warn
from batchyard.launch.remote.inputs import LocalInput
from batchyard.launch.remote.site import Site
from batchyard.models import adapters, fingerprints
from batchyard.models.locate import adapter_base
from batchyard.runs import files
from batchyard.runs.folder import Run


def bring(site: Site, there: Path, run: Run, *, with_model: bool, staged: Sequence[str]) -> None:
    """Copy a run's folder from the site, without its checkpoints.

    `staged` lists this machine's paths that the site has copies of, among which an adapter's base model may be.
    """
    excluded = ["/checkpoints/", ".*", *([] if with_model else ["/model/"])]
    # result.json marks a run as complete, so it is copied last.
    for also in (["/result.json"], []):
        site.ssh.receive(there, run.dir, "--times", *(f"--exclude={name}" for name in excluded + also))
    if with_model and (base := adapter_base(run.model_dir)) and Path(base).is_absolute():
        _point_at_local_base(site, run, Path(base), staged)


def _point_at_local_base(site: Site, run: Run, base: Path, staged: Sequence[str]) -> None:
    """Point a fetched adapter at its base model on this machine, in place of the site's path.

    Only the same files that it was trained on will do.
    """
    config, trained_on = run.model_dir / "adapter_config.json", adapters.trained_on(run.model_dir).fingerprint

    def is_base(path: Path) -> bool:
        if trained_on:
            return fingerprints.is_model(path, trained_on, str(run.root.dir), remember=True)
        return LocalInput("model.name", "", path).place(site.root) == base

    found = next(filter(is_base, (Path(path) for path in staged if Path(path).name == base.name)), None)
    if found is None and base.parent.parent == site.root.run(run.id).dir.parent:
        found = run.root.run(base.parent.name).model_dir
        fix = f"Fetch {base.parent.name} too."
    else:
        fix = f"Copy it here, and name it as base_model_name_or_path in {config}."
    if found:
        files.write_json(config, files.read_json(config) | {"base_model_name_or_path": str(found)})
    if not (found and found.exists()):
        reason = f"{run.id} is an adapter for {base}, which only the site has"
        warn(reason, fix)
