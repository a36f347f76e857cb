"""Draft a site's profile from what its Slurm reports."""

import re
from collections.abc import Iterator
from typing import Any

from batchyard.slurm import limits
from batchyard.slurm.options import gpus_in_gres
from batchyard.spec.durations import to_seconds, to_text

_DEBUG = re.compile(r"debug|dbg|dev|test", re.I)
_WHOLE = ("NODE", "TOPO")
_AMD = re.compile(r"mi\d{3}|amd|gfx", re.I)


def draft_profile(account: str | None, cluster: str | None = None) -> dict[str, Any]:
    """Return a profile with the account's queues. The default ones come first, since the first that fits is chosen."""
    live = limits.of(cluster)
    account = account or live.default_account
    usual = live.qos_limits(account, None, None).get("Name")
    names = sorted(live.qos_by_account.get(account or "", []), key=lambda name: name != usual)
    partitions = sorted(live.partitions.values(), key=lambda partition: partition.get("Default") != "YES")
    queues = [queue for partition in partitions for queue in _queues(live, partition, account, names)]
    profile = {"slurm_cluster": cluster, "account": account, "max_array_size": live.max_array_size, "queues": queues}
    return _known(profile)


def _queues(
    live: limits.Limits, partition: limits.Row, account: str | None, names: list[str]
) -> Iterator[dict[str, Any]]:
    name = partition["PartitionName"]
    nodes_by_type = describe_nodes(live.node_kinds(name))
    allowed, denied = (partition.get(key, "ALL").split(",") for key in ("AllowQos", "DenyQos"))
    usable = [qos for qos in names if (allowed == ["ALL"] or qos in allowed) and qos not in denied]
    for qos in usable if names else [""]:
        own = live.qos_limits(account, name, qos) if qos else {}
        nodes = [partition.get("MaxNodes", ""), partition.get("TotalNodes", "")]
        nodes += re.findall(r"\bnode=(\d+)", f"{own.get('MaxTRES')},{own.get('MaxTRESPU')}")
        times = [text for text in (partition.get("MaxTime", ""), own.get("MaxWall", "")) if text[:1].isdigit()]
        queue = {
            "partition": name,
            "qos": qos,
            "max_nodes": min((int(count) for count in nodes if count.isdigit()), default=None),
            "max_time": to_text(min(map(to_seconds, times))) if times else None,
            "max_submitted": live.max_submitted(account, name, qos or None),
            "debug": bool(_DEBUG.search(f"{name} {qos}")),
            # Slurm 26.05 shows it as Exclusive.
            "whole_nodes": partition.get("OverSubscribe") == "EXCLUSIVE" or partition.get("Exclusive") in _WHOLE,
        }
        yield from (_known(queue | {"node": dict(node)}) for node in nodes_by_type or [{}])


def describe_nodes(kinds: list[list[str]]) -> list[dict[str, Any]]:
    """Describe a partition's first kind of node, or one kind for each type of GPU if it has several."""
    by_type: dict[str | None, dict[str, Any]] = {}
    for cores, megabytes, gres in (kind for kind in kinds if len(kind) == 3 and kind[0].isdigit()):
        entries = [entry for entry in re.sub(r"\(.*?\)", "", gres).split(",") if gpus_in_gres(entry)]
        for entry in entries or [""]:
            typed = re.match(r"gpu:(?!no_consume:)([^:]+):", entry)
            node = {
                "gpus": gpus_in_gres(entry),
                "gpu": typed and typed[1],
                "vendor": "amd" if _AMD.search(entry) else None,
                "cores": int(cores),
                "memory_gb": int(megabytes.rstrip("+")) // 1024,
            }
            by_type.setdefault(typed[1] if typed else None, _known(node))
    named = [node | {"gpu_type": name} for name, node in by_type.items() if name]
    return named if len(named) > 1 else list(by_type.values())[:1]


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
