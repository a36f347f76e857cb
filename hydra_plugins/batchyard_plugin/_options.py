"""Translate between hydra-submitit-launcher's option names and batchyard's keys."""

from typing import Any

from batchyard.slurm.options import gpus_in_gres

_KEYS = {
    "cluster": "cluster",
    "root": "root",
    "budget": "budget",
    "dry_run": "dry_run",
    "nodes": "resources.nodes",
    "tasks_per_node": "resources.ranks_per_node",
    "timeout_min": "resources.time",
    "cpus_per_task": "resources.cpus_per_rank",
    "gpus_per_node": "resources.gpus_per_node",
    "mem_gb": "resources.memory_gb",
    "account": "cluster.account",
    "partition": "cluster.partition",
    "qos": "cluster.qos",
    "array_parallelism": "sweep.throttle",
}
_PASSED_TO_SBATCH = ("comment", "constraint", "exclude", "gres", "mem_per_gpu", "mem_per_cpu")


def as_settings(options: dict[str, Any]) -> dict[str, Any]:
    settings = {key: options[name] for name, key in _KEYS.items() if options[name] is not None}
    passed = {name: options[name] for name in _PASSED_TO_SBATCH} | options["additional_parameters"]
    settings |= {f"cluster.sbatch.{name}": value for name, value in passed.items() if value is not None}

    # However GPUs and cores are asked for, the site's rules and the cost must see them.
    tasks, in_gres = options["tasks_per_node"], gpus_in_gres(str(passed["gres"]))
    if gpus := options["gpus_per_node"] or (options["gpus_per_task"] or 0) * tasks or in_gres:
        settings["resources.gpus_per_node"] = gpus
        if options["cpus_per_gpu"]:
            settings["resources.cpus_per_rank"] = max(1, options["cpus_per_gpu"] * gpus // tasks)
    if options["setup"]:
        settings["cluster.setup"] = options["setup"]
    # An app that starts over must not be run again unless its user says that it can go on.
    again = options["max_num_timeout"]
    recovery = {"warning": f"{options['signal_delay_s']}s", "max_requeues": again, "max_retries": again}
    return settings | {f"recovery.{name}": value for name, value in recovery.items()}


def in_launcher_terms(text: str) -> str:
    """Replace batchyard's keys in a message by the options that a Hydra app's user types."""
    names = {key: name for name, key in _KEYS.items() if "." in key}
    names |= {"recovery.warning": "signal_delay_s", "recovery.max_requeues": "max_num_timeout"}
    for key, name in (names | {"cluster.sbatch": "additional_parameters"}).items():
        text = text.replace(key, f"hydra.launcher.{name}")
    return text
