"""Ask the live cluster for its partitions, accounts, QOS and limits."""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from batchyard.runs.processes import user_name
from batchyard.slurm.commands import SlurmError, call, fields_of
from batchyard.spec.memo import remembered

Row = dict[str, str]


def _ask(*command: str, cluster: str | None = None) -> str:
    """Return a command's output, or "" if it fails: sites restrict these commands, and some have no accounting."""
    with contextlib.suppress(SlurmError):
        return call(*command, timeout=20, cluster=cluster)
    return ""


def _table(entity: str, fields: str, *where: str) -> list[Row]:
    text = _ask("sacctmgr", "--noheader", "--parsable2", "show", entity, *where, f"format={fields}")
    names, rows = fields.split(","), (line.split("|") for line in text.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows if len(row) == len(names)]


@remembered
def of(cluster: str | None) -> "Limits":
    """Return the limits of the cluster that `-M` would name, or of this machine's own. Each is asked for once."""
    return Limits(cluster)


def cluster_names() -> list[str]:
    """Return the clusters that `-M` can name."""
    return [row["Cluster"] for row in _table("cluster", "Cluster")]


@dataclass
class Limits:
    cluster: str | None

    @functools.cached_property
    def _settings(self) -> Row:
        return dict(re.findall(r"^(\w+) *= *(.*)", _ask("scontrol", "show", "config", cluster=self.cluster), re.M))

    @property
    def cluster_name(self) -> str | None:
        return self.cluster or self._settings.get("ClusterName")

    @property
    def max_array_size(self) -> int | None:
        size = self._settings.get("MaxArraySize", "")
        return max(1, int(size)) if size.isdigit() else None

    def node_names(self, partition: str | None) -> list[tuple[str, ...]]:
        """Return the name, host name and address of each node in a partition, or in any partition."""
        lines = _ask("scontrol", "--all", "--oneliner", "show", "node", cluster=self.cluster).splitlines()
        return [
            tuple(node.get(field, "") for field in ("NodeName", "NodeHostName", "NodeAddr"))
            for node in map(fields_of, lines)
            if "Partitions" in node and (not partition or {*partition.split(",")} & {*node["Partitions"].split(",")})
        ]

    @functools.cached_property
    def partitions(self) -> dict[str, Row]:
        """Each partition's settings by name, from scontrol, which some sites allow while they refuse sinfo."""
        lines = _ask("scontrol", "--all", "--oneliner", "show", "partition", cluster=self.cluster).splitlines()
        return {row["PartitionName"]: row for row in map(fields_of, lines) if "PartitionName" in row}

    def _partition(self, name: str | None) -> Row:
        default = next((row for row in self.partitions.values() if row.get("Default") == "YES"), {})
        return self.partitions.get(name, {}) if name else default

    def node_kinds(self, partition: str) -> list[list[str]]:
        """Return the cores, megabytes and GRES of each kind of node in a partition."""
        command = ["sinfo", "--noheader", "--exact", f"--partition={partition}", "--format=%c|%m|%G"]
        return [line.split("|") for line in _ask(*command, cluster=self.cluster).splitlines()]

    @property
    def _own_rows(self) -> list[str]:
        """The filters that limit sacctmgr to this user and cluster, as one database may serve several clusters."""
        return [f"user={user_name()}", *([f"cluster={self.cluster_name}"] if self.cluster_name else [])]

    @functools.cached_property
    def _accounting(self) -> tuple[list[Row], dict[str, Row]]:
        """The user's associations, and every QOS. Asked together, since each answer takes a quarter of a second."""
        with ThreadPoolExecutor(2) as pool:
            associations = pool.submit(_table, "assoc", "Account,Partition,DefaultQOS,QOS,MaxSubmit", *self._own_rows)
            every_qos = pool.submit(_table, "qos", "Name,MaxWall,MaxTRES,MaxTRESPU,MaxSubmitPU,MaxSubmitPA")
        return associations.result(), {row["Name"]: row for row in every_qos.result()}

    @property
    def qos_by_account(self) -> dict[str, list[str]]:
        """The user's accounts, and the QOS that each may use."""
        found: dict[str, set[str]] = {}
        for row in self._accounting[0]:
            found.setdefault(row["Account"], set()).update(filter(None, row["QOS"].split(",")))
        return {account: sorted(names) for account, names in sorted(found.items())}

    @functools.cached_property
    def default_account(self) -> str | None:
        if len(accounts := list(self.qos_by_account)) == 1:
            return accounts[0]
        return next((row["DefaultAccount"] for row in _table("user", "DefaultAccount", *self._own_rows)), None)

    def _association(self, account: str | None, partition: str | None) -> Row:
        """Return the association that a job would run under: the partition's own, or else the account's."""
        name = (account or self.default_account or "").lower()
        by_partition = {row["Partition"]: row for row in self._accounting[0] if row["Account"] == name}
        return by_partition.get(self._partition(partition).get("PartitionName", "").lower()) or by_partition.get("", {})

    def qos_limits(self, account: str | None, partition: str | None, qos: str | None) -> Row:
        name = qos or self._association(account, partition).get("DefaultQOS") or "normal"
        return self._accounting[1].get(name.lower(), {})

    def max_submitted(self, account: str | None, partition: str | None, qos: str | None) -> int | None:
        """Return how many jobs the user may have in the queue at once, or None if no limit is known.

        An association's limit counts only where neither the job's QOS nor the partition's sets one.
        """
        of_partition = self._accounting[1].get(self._partition(partition).get("QoS", ""), {})
        rows = self.qos_limits(account, partition, qos), of_partition
        limits = [row[name] for row in rows for name in ("MaxSubmitPU", "MaxSubmitPA") if row.get(name)]
        limits = limits or [self._association(account, partition).get("MaxSubmit", "")]
        return min((int(limit) for limit in limits if limit.isdigit()), default=None)

    def jobs_in_queue(self, partition: str | None, qos: str | None) -> int:
        """Count the user's queued jobs as a submit limit does, with every task of an array as a job."""
        scope = [f"--qos={qos}"] if qos else [f"--partition={partition}"] if partition else []
        command = ["squeue", "--noheader", "--all", "--array", f"--user={user_name()}", "--format=%i", *scope]
        return len(_ask(*command, cluster=self.cluster).split())

    def explain_refusal(self, message: str, account: str | None, partition: str | None, qos: str | None) -> str:
        """Return a sentence with the limits or valid names behind a refusal, which sbatch leaves out."""
        if "--cluster" in message:
            return f"Clusters: {', '.join(cluster_names()) or 'none found'}."
        if "Invalid account" in message:
            return f"Your accounts: {', '.join(self.qos_by_account) or 'none found'}."
        if "Invalid qos" in message:
            allowed = self._association(account, partition).get("QOS", "")
            return f"Your QOS: {allowed.replace(',', ', ') or 'none found'}."
        if "invalid partition" in message.lower():
            return f"Partitions: {', '.join(self.partitions)}."
        if "QOS" in message:
            owner, facts = "QOS", self.qos_limits(account, partition, qos)
        else:
            names = ("PartitionName", "MaxNodes", "MaxTime", "TotalNodes", "TRES")
            owner, facts = "partition", {name: self._partition(partition).get(name, "") for name in names}
        known = ", ".join(f"{name}={value}" for name, value in facts.items() if value)
        return f"The {owner} has {known}." if known else ""
