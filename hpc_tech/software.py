"""Write the shell lines that load a site's software: modules, conda and a venv."""

import shlex

from batchyard.spec.cluster import ClusterSpec, Software

MISSING_MODULE = "Going on without the module"


def shell_path(path: str) -> str:
    """Quote a path for the shell. A leading ~/ becomes the home folder of whoever runs the line."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


def setup_outside_jobs(cluster: ClusterSpec) -> list[str]:
    """Return the lines of `cluster.setup` to run on a login node.

    There are none unless the user's software may depend on them, since they may be meant for compute nodes only.
    """
    software = cluster.software
    return cluster.setup if software.modules or software.conda or software.venv or software.container.image else []


def loading_lines(software: Software) -> list[str]:
    """Return the shell lines that load the modules, and activate the conda environment or venv."""
    lines = []
    if software.site_modules or software.modules:
        # Only a login shell has `module`. The assignment keeps the profile from resetting PATH.
        lines += ["# shellcheck source=/dev/null", 'type module &>/dev/null || PATH="$PATH" source /etc/profile']
        lines += [f"module use {shell_path(path)}" for path in software.module_paths]
        for name in map(shlex.quote, software.site_modules):
            lines.append(f"module load {name} || echo {MISSING_MODULE} {name} >&2")
        lines += [f"module load {shlex.quote(name)} || exit 1" for name in software.modules]
    if software.conda or software.venv:
        lines.append("unset PYTHONHOME")
    if software.conda:
        lines.append(f'eval "$(conda shell.bash hook)" && conda activate {shell_path(software.conda)} || exit 1')
    if software.venv:
        lines += ["# shellcheck source=/dev/null", f"source {shell_path(software.venv)}/bin/activate || exit 1"]
    return lines


def activation_lines(software: Software) -> list[str]:
    """Return `loading_lines`, and then undo what they do to PYTHONHOME and PYTHONPATH.

    A module sets those for its own Python, and they would shadow the packages of any other.
    """
    if not (lines := loading_lines(software)):
        return []
    return ["own_python_path=${PYTHONPATH-}", *lines, "unset PYTHONHOME", 'export PYTHONPATH="$own_python_path"']
