"""A site as data, what a user asks of it, and what the job is given."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from batchyard.spec.section import Count, Duration, Positive, Section, Text, VariableName, Variables, Whole

Host = Annotated[str, StringConstraints(pattern=r"^\w[\w.@-]*$")]
# A comma would make a list of it, and a colon a count.
SlurmName = Annotated[str, StringConstraints(pattern=r"^\w[\w.+-]*$")]
TorchBuild = Annotated[str, StringConstraints(pattern=r"^(cpu|xpu|\*|(cu|rocm)(\d[\d.]*\*?|\*))$")]


class Node(Section):
    gpus: Whole = 0
    """The number of GPUs in a node, as Slurm counts them."""
    gpu: str | None = None
    """The GPUs' name, by which their peak TFLOP/s is looked up."""
    gpu_type: SlurmName | None = None
    """Slurm's name for the GPUs, as in `--gres=gpu:a100:4`. Set it where a job must name it."""
    gpu_memory_gb: Positive | None = None
    """The memory of one GPU."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """The GPUs' maker, which chooses between CUDA and ROCm."""
    bf16: bool = True
    """Whether the GPUs can compute in bf16."""
    cores: Count | None = None
    """The cores of a node that a job can ask for."""
    memory_gb: Positive | None = None
    """The memory of a node that a job can ask for."""


class Queue(Section):
    """A partition and QOS with its limits."""

    partition: str | None = None
    """Slurm's name for the partition."""
    qos: str | None = None
    """Slurm's name for the QOS."""
    constraint: Text | None = None
    """Features that its jobs ask for. `cluster.sbatch.constraint` picks the queue with the same, or adds to it."""
    min_nodes: Count = 1
    """The fewest nodes that a job may ask for."""
    max_nodes: Count | None = None
    """The most nodes that a job may ask for."""
    max_time: Duration | None = None
    """The longest time limit of a job."""
    max_node_hours: Positive | None = None
    """The most node-hours that a job may ask for."""
    max_submitted: Count | None = None
    """The most jobs that one user may have queued and running."""
    debug: bool = False
    """Whether it is the debug queue. Rehearsals go there, and other jobs only if they name it."""
    chaining: bool = True
    """Whether a run may go on in a further job after its time limit."""
    whole_nodes: bool = False
    """Whether a job gets, and pays for, whole nodes only."""
    node: Node | None = None
    """The queue's nodes, where they differ from `cluster.node`."""
    per_node_hour: Positive | None = None
    """The price of a node-hour, where it differs from `cluster.billing.per_node_hour`."""
    env: Variables = {}
    """Environment variables for the queue's jobs."""
    unconfirmed: list[str] = []
    """The names of the limits that only warn when a job exceeds them."""


class RefusedOption(Section):
    option: str
    """The long name of the sbatch option."""
    containing: str = ""
    """Refuse only values that hold this text."""
    reason: str
    """Why the site refuses it, as shown to the user."""
    unconfirmed: bool = False
    """Only warn of the option, and do not refuse it."""


class Billing(Section):
    unit: str = "node-hours"
    """The unit in which costs and `budget` are stated."""
    per_node_hour: Positive = 1
    """The price of a whole node for an hour."""
    shares: list[Literal["gpus", "cores", "memory"]] = []
    """Part of a node pays its largest share of these; with none listed it pays for the whole node."""
    round_up_to_gpus: bool = False
    """Whether a job's share of a node is rounded up to whole GPUs."""
    cores: Count | None = None
    """The cores that count as a whole node, where that is more than a job can ask for."""
    memory_gb: Positive | None = None
    """The memory that counts as a whole node, where that is more than a job can ask for."""
    balance_command: Text | None = None
    """The site's command for the allocation's balance, whose output `usage` shows. Only a profile can set it."""


class Purge(Section):
    path: str
    """A folder whose old files the site deletes."""
    days: Count
    """After how many days the files are deleted."""


class Storage(Section):
    root: str | None = None
    """The default `root`, if its parent folder exists. `$account` and variables are filled in."""
    purged: list[Purge] = []
    """Folders whose old files the site deletes. A root in one gets a warning."""
    node_local: list[str] = []
    """Folders that other nodes cannot see. A root in one is refused."""


class Container(Section):
    """The container that the ranks run in, if `image` is set."""

    runtime: Literal["apptainer", "singularity", "docker", "podman", "pyxis"] = "apptainer"
    """The program that starts the image."""
    image: Text | None = None
    """The image: a file, or an address that the runtime can pull."""
    python: Text = "python3"
    """The image's Python."""
    mounts: list[Text] = []
    """What to mount besides the root, the working folder, the data and the model, as PATH or SOURCE:TARGET."""
    options: list[Text] = []
    """More options for the runtime."""


class Software(Section):
    module_paths: list[Text] = []
    """Folders to add with `module use`."""
    site_modules: list[Text] = []
    """The profile's own modules, which load first. Sites rename modules, so one that is missing only warns."""
    modules: list[Text] = []
    """Your modules, for `module load`. One that does not load is refused."""
    conda: Text | None = None
    """A conda environment to activate, by name or path."""
    venv: Text | None = None
    """The path of a virtual environment to activate."""
    container: Container = Container()
    python: Text = "python3"
    """The Python from which `stage` builds its environment."""
    packages: list[Text] = []
    """The packages that `stage` installs besides those that batchyard needs."""
    index: Text | None = None
    """A package index that `stage` asks first, also for torch."""
    torch_builds: list[TorchBuild] = []
    """The builds of torch that run on the site, such as `[cu126, cu12*]`. `stage` fetches the first without a `*`.
    Unset: those for the GPUs' vendor.
    """


class ClusterSpec(Section):
    name: str = "local"
    """The profile's name."""
    scheduler: Literal["local", "slurm"] = "slurm"
    """Whether runs are submitted to Slurm, or start on this machine."""
    account: Text | None = None
    """The project that pays. Unset: `$SBATCH_ACCOUNT`."""
    partition: Text | None = None
    """The partition to submit to. Unset: that of the first queue that fits."""
    qos: Text | None = None
    """The QOS to submit with. Unset: that of the first queue that fits."""
    gpu_type: SlurmName | None = None
    """Slurm's name for the GPUs to ask for, which also picks the queues that have them. Unset: `node.gpu_type`."""
    slurm_cluster: SlurmName | None = None
    """What Slurm's commands need after `-M`, where a login node serves several clusters. Unset: `$SLURM_CLUSTERS`."""
    mail: Annotated[str, StringConstraints(pattern=r"^\w[\w.+@,-]*$")] | None = None
    """An address to which Slurm sends one mail when a run, a sweep or a pipeline is over."""
    sbatch: dict[str, bool | str | None] = {}
    """More sbatch options, by their long names. `true` gives a bare flag."""
    srun: list[str] = []
    """More options for srun."""
    setup: list[str] = []
    """Shell lines for the job script, before the modules."""
    env: Variables = {}
    """Environment variables for the job, such as NCCL's."""
    host: Host | None = None
    """The login node, as ssh knows it. If it is set, runs are submitted through ssh from this machine."""
    transfer_host: Host | None = None
    """The host that files are copied through. Unset: `host`."""
    software: Software = Software()
    secrets: list[VariableName] = ["HF_TOKEN", "WANDB_API_KEY"]
    """Variables that reach the job, also over ssh, but no file. Obvious credentials are hidden even if unlisted."""

    node: Node | None = None
    queues: list[Queue] = []
    """The site's partitions and QOS, with their limits. The first that fits a request is chosen."""
    requires_account: bool = False
    """Refuse a job without `cluster.account`."""
    refuses: list[RefusedOption] = []
    """sbatch options that the site does not take."""
    gpu_option: Literal["gres", "gpus-per-node", "gpus-per-task", "none"] = "gres"
    """How Slurm is asked for GPUs. NCCL may need `srun: [--gres-flags=allow-task-sharing]` with `gpus-per-task`."""
    cores_per_gpu: Count | None = None
    """The cores to ask for with each GPU, unless `resources.cpus_per_rank` is set."""
    min_cores_per_gpu: Count | None = None
    """The fewest cores for each GPU that the site accepts."""
    memory_per_gpu_gb: Positive | None = None
    """The memory to ask for with each GPU, unless `resources.memory_gb` is set."""
    whole_node_srun: list[str] = []
    """Binding options that are valid only when all of a node's GPUs and cores are used."""
    job_scratch_env: list[str] = []
    """Variables to point at a folder of each rank's own, which is removed when the rank ends."""
    requeue: bool = True
    """Whether jobs may requeue. Where they may not, a run goes on in a follow-on job."""
    internet: bool = False
    """Whether compute nodes can download a model."""
    max_array_size: Count | None = None
    """The most tasks in a job array, in any queue. Slurm is asked for its own limit too."""
    max_submitted: Count | None = None
    """The most jobs that one user may have in all queues. Slurm is asked for its own limit too."""
    storage: Storage = Storage()
    billing: Billing = Billing()


class ResourcesSpec(Section):
    nodes: Count = 1
    """The number of nodes for each run."""
    gpus_per_node: Whole | None = None
    """The GPUs on each node. Unset: all of a site's node, none for `cluster=slurm`, and locally one if there is one."""
    ranks_per_node: Count | None = None
    """The processes on each node. Unset: one for each GPU, or 1."""
    cpus_per_rank: Count | None = None
    """The cores for each process. Unset: the site's share for the GPUs."""
    memory_gb: Positive | None = None
    """The memory on each node. Unset: the site's share for the GPUs."""
    time: Duration | None = None
    """The time limit of each job. Unset: 1h. Local runs have none."""


class Placement(Section):
    """The resources and queue that a job asks for, with every blank filled in from the site's profile."""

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
