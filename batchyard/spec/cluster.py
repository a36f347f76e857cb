"""A site as data, what a user asks of it, and what the job is given."""

from typing import Literal

from batchyard.spec.section import Count, Duration, Positive, Section, Text, Variables, Whole


class Node(Section):
    gpus: Whole = 0
    gpu: str | None = None
    gpu_memory_gb: Positive | None = None
    vendor: Literal["nvidia", "amd"] = "nvidia"
    bf16: bool = True
    cores: Count | None = None
    memory_gb: Positive | None = None


class Queue(Section):
    """A partition and QOS with its limits. The first listed queue that fits a request is chosen."""

    partition: str | None = None
    qos: str | None = None
    min_nodes: Count = 1
    max_nodes: Count | None = None
    max_time: Duration | None = None
    max_node_hours: Positive | None = None
    max_submitted: Count | None = None
    debug: bool = False
    chaining: bool = True
    whole_nodes: bool = False
    node: Node | None = None
    per_node_hour: Positive | None = None
    env: Variables = {}
    unconfirmed: list[str] = []


class RefusedOption(Section):
    option: str
    containing: str = ""
    reason: str
    unconfirmed: bool = False


class Billing(Section):
    unit: str = "node-hours"
    per_node_hour: Positive = 1
    # Part of a node pays its largest share of these; with none listed it pays for the whole node.
    shares: list[Literal["gpus", "cores", "memory"]] = []
    round_up_to_gpus: bool = False
    # What counts as a whole node's cores and memory, where that is more than a job can ask for.
    cores: Count | None = None
    memory_gb: Positive | None = None


class Purge(Section):
    path: str
    days: Count


class Storage(Section):
    root: str | None = None
    purged: list[Purge] = []
    node_local: list[str] = []


class ClusterSpec(Section):
    name: str = "local"
    scheduler: Literal["local", "slurm"] = "slurm"
    account: Text | None = None
    partition: Text | None = None
    qos: Text | None = None
    sbatch: dict[str, bool | str | None] = {}
    srun: list[str] = []
    setup: list[str] = []
    env: Variables = {}

    node: Node | None = None
    queues: list[Queue] = []
    requires_account: bool = False
    refuses: list[RefusedOption] = []
    gpu_option: Literal["gres", "gpus-per-node", "gpus-per-task", "none"] = "gres"
    cores_per_gpu: Count | None = None
    min_cores_per_gpu: Count | None = None
    memory_per_gpu_gb: Positive | None = None
    whole_node_srun: list[str] = []
    job_scratch_env: list[str] = []
    requeue: bool = True
    internet: bool = False
    max_array_size: Count | None = None
    max_submitted: Count | None = None
    storage: Storage = Storage()
    billing: Billing = Billing()


class ResourcesSpec(Section):
    nodes: Count = 1
    gpus_per_node: Whole | None = None
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    memory_gb: Positive | None = None
    time: Duration | None = None


class Placement(Section):
    """The request with every blank filled in from the site."""

    nodes: int
    gpus_per_node: int
    ranks_per_node: int
    cpus_per_rank: int | None
    memory_gb: float | None
    minutes: int | None
    partition: str | None
    qos: str | None
    queue: Queue | None
    node: Node | None

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node
