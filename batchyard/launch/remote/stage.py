"""Stage a spec: send its code, packages, models and data to a site."""

import shlex
from collections.abc import Sequence
from typing import Any

from batchyard.hpc_tech.containers import LIKE_APPTAINER
from batchyard.launch.remote import hub
from batchyard.launch.remote.build_job import build_placement
from batchyard.launch.remote.environment import stage_environment
from batchyard.launch.remote.forward import as_on_site, link_to, listing_of, staged_places
from batchyard.launch.remote.inputs import hub_inputs, is_read_in, local_inputs, specs_of
from batchyard.launch.remote.site import Site
from batchyard.spec.errors import Problem, Refused


def stage(overrides: Sequence[str]) -> dict[str, Any] | None:
    """Stage all that the overrides need, and return the root, the Python and the bytes sent. A dry run returns None."""
    specs = specs_of(overrides)
    first = specs[0]
    if first.cluster.scheduler == "local":
        raise Refused(Problem("cluster", "local", "needs no staging", "Name a site, or cluster=slurm."))
    container = first.cluster.software.container
    if container.runtime in LIKE_APPTAINER and "://" in (image := container.image or ""):
        reason = "would be pulled on the login node, and again by the job that builds the environment"
        fix = f"Run `{container.runtime} pull image.sif {shlex.quote(image)}`, and name that file."
        raise Refused(Problem("cluster.software.container.image", image, reason, fix))
    build_placement(first)
    from_hub, learned = hub_inputs(specs), hub.checkpoints_of(specs)
    if first.dry_run:
        own = [one.name for one in local_inputs(specs) if not is_read_in(one.key) and first.cluster.host]
        names = dict.fromkeys([*own, *(one.name for one in from_hub), *learned])
        print("Would stage the code and its packages", *names, sep=", ")
        return None
    site = Site.open(first)
    print(f"Staging to {f'{first.cluster.host}:' if site.is_remote else ''}{site.root.dir}", flush=True)
    # Downloads come first, so that a misspelt name is found before anything is built.
    snapshots = dict(found for wanted in from_hub for found in hub.download(wanted))
    snapshots |= dict(found for name, metric in learned.items() for found in hub.download_checkpoint(name, metric))
    places = staged_places(specs, site)
    missing = site.not_whole([listing_of(place) for place in places.values()])
    for one, place in places.items():
        print(f"Sending {one.name}" if listing_of(place) in missing else f"{one.name} is there already", flush=True)
        sources, options = one.rsync_arguments()
        # Hidden files, such as .env and .git, are left out.
        site.send_version(sources, place.parent, *options, "--times", f"--include=/{one.path.name}", "--exclude=.*")
    for wanted, snapshot in snapshots.items() if site.is_remote else ():
        print(f"Sending {wanted.name}", flush=True)
        hub.send(wanted, snapshot, site)
    environment = stage_environment(site, as_on_site(first.cluster, places), specs)
    if site.is_remote:
        link_to(site, specs, overrides, environment)
    sent = site.ssh.bytes_sent if site.is_remote else 0
    return {"root": str(site.root.dir), "python": environment.python, "bytes_sent": sent}
