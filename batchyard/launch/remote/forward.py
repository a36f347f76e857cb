"""Forward a command to batchyard on its site, which plans, checks and submits it as if it had been typed there."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.console.messages import print_or_refuse
from batchyard.hpc_tech import placement
from batchyard.hpc_tech.software import activation_lines, setup_outside_jobs
from batchyard.hpc_tech.staging import listings
from batchyard.hpc_tech.staging.needs import extras_for
from batchyard.hpc_tech.staging.record import PURGED, StagedEnvironment
from batchyard.launch.plan.checks import not_overruled
from batchyard.launch.plan.torch_checks import check_torch
from batchyard.launch.remote.bundle import send_bundle
from batchyard.launch.remote.hints import stage_command
from batchyard.launch.remote.inputs import LocalInput, hub_inputs, is_read_in, local_inputs, specs_of, with_names
from batchyard.launch.remote.link import Link
from batchyard.launch.remote.own_packages import stamp_of_own_packages
from batchyard.launch.remote.site import Site
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import Spec


def staged_places(specs: Sequence[Spec], site: Site) -> dict[LocalInput, Path]:
    """Return the path on the site of each local input that needs staging. On a login node, none does."""
    inputs = local_inputs(specs) if site.is_remote else []
    return {one: one.place(site.root) for one in inputs if not is_read_in(one.key)}


def listing_of(place: Path) -> Path:
    return place.with_name(listings.OF_VERSION)


def as_on_site(cluster: ClusterSpec, places: dict[LocalInput, Path]) -> ClusterSpec:
    """Return the cluster's settings with each staged input's name replaced by its path on the site."""
    paths = {one.name: str(place) for one, place in places.items()}
    return ClusterSpec(**with_names(cluster.model_dump(), lambda key, name: paths.get(name, name), "cluster"))


def link_to(site: Site, specs: Sequence[Spec], overrides: Sequence[str], environment: StagedEnvironment) -> Link:
    """Send the code and config files, and save and return the link for calling batchyard on the site."""
    cluster = specs[0].cluster
    assert cluster.host
    inputs, before = local_inputs(specs), Link.recall(cluster.name, cluster.host)
    settings = [one for one in inputs if is_read_in(one.key)]
    own_code = any(spec.shell_line or spec.own_metrics or not spec.action.is_shipped for spec in specs)
    link = Link(
        cluster.name,
        cluster.host,
        cluster.transfer_host,
        cluster.internet,
        str(site.root.dir),
        [*setup_outside_jobs(cluster), *activation_lines(cluster.software)],
        environment.host_python,
        send_bundle(site, settings, cluster.secrets, own_code=own_code, skipped=specs[0].skip_checks),
        cluster.secrets,
        sorted({*(before.own_code if before else ()), *[str(Path.cwd())] * own_code}),
        [f"cluster={cluster.name}", *(override for override in overrides if override.startswith("cluster.host="))],
        sorted({*(before.staged if before else ()), *(str(one.path) for one in inputs)}),
    )
    link.remember()
    return link


def _check_staged_torch(spec: Spec, environment: StagedEnvironment, fix: str) -> Iterator[Problem]:
    problems = check_torch(spec, placement.place(spec.resources, spec.cluster), environment.torch)
    return (dataclasses.replace(problem, fix=fix) for problem in not_overruled(problems, spec.skip_checks))


def forward_spec(command: str | None, overrides: Sequence[str], *, as_json: bool, added: Sequence[str] = ()) -> int:
    """Check that the site has what a command needs, run the command there, and return its exit status.

    `added` are the overrides that the command puts after the user's, with its action first.
    """
    specs = specs_of([*overrides, *added])
    site, fix = Site.open(specs[0]), f"To stage it: {stage_command([*overrides, *added[:1]])}"
    places = staged_places(specs, site)
    # The site's own check finds a missing model, and cannot tell a missing data set from a wrong one.
    datasets = {one: one.mark(site.hub_cache) for one in hub_inputs(specs) if one.kind == "dataset"}
    datasets = {} if specs[0].cluster.internet else datasets
    environment = site.environment(as_on_site(specs[0].cluster, places))
    lists = {place: listing_of(place) for place in places.values()}
    lists |= {mark: one.listing(site.hub_cache) for one, mark in datasets.items()}
    built = environment.listings(site.root) if environment else []
    purged = site.not_whole([*lists.values(), *built])
    missing = site.missing(list(datasets.values())) + [place for place in lists if lists[place] in purged]
    reason = f"is not on {specs[0].cluster.host}, or has changed or lost files since it was staged"
    problems = [Problem(one.key, one.name, reason, fix) for one, place in places.items() if place in missing]
    problems += [Problem("data", one.name, reason, fix) for one, place in datasets.items() if place in missing]
    if environment is None:
        problems.append(Problem("", None, f"No environment with this software is staged in {site.root.dir}", fix))
    elif set(built) & set(purged):
        problems.append(Problem("", None, PURGED, fix))
    elif lacking := environment.lacking(set().union(*map(extras_for, specs))):
        problems.append(Problem("", None, f"The staged environment lacks the packages for {', '.join(lacking)}", fix))
    elif stamp_of_own_packages(specs[0].cluster.software.packages) not in ("", environment.own_packages):
        problems.append(Problem("cluster.software.packages", None, "one has changed since it was staged", fix))
    if problems or environment is None:
        raise Refused(*problems)
    # On the site batchyard runs as a snapshot, which does not know the versions that it needs.
    print_or_refuse(dict.fromkeys(found for spec in specs for found in _check_staged_torch(spec, environment, fix)))

    link = link_to(site, specs, overrides, environment)
    paths = {one.name: one.named_at(place) for one, place in places.items()} | link.bundle.settings
    on_site = [*added, "cluster.host=null", "cluster.transfer_host=null", f"root={site.root.dir}"]
    request = {"command": command, "typed": list(overrides), "words": [*overrides, *on_site], "paths": paths}
    return link.call(site, {**request, "json": as_json, "overruled": "queued-scripts" in specs[0].skip_checks})
