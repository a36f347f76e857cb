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
    """Devices, as Slurm counts them."""
    gpu: str | None = None
    """Their name, by which the peak rate is found."""
    gpu_type: SlurmName | None = None
    """Slurm's name for them, as in `--gres=gpu:a100:4`. Set it where a job must name it."""
    gpu_memory_gb: Positive | None = None
    """Of one device."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """Chooses between CUDA and ROCm."""
    bf16: bool = True
    """Whether the devices compute in it."""
    cores: Count | None = None
    """Those that a job can ask for."""
    memory_gb: Positive | None = None
    """What a job can ask for."""


class Queue(Section):
    """A partition and QOS with its limits."""

    partition: str | None = None
    """Slurm's name for it."""
    qos: str | None = None
    """Slurm's name for it."""
    constraint: Text | None = None
    """Features that its jobs ask for. `cluster.sbatch.constraint` picks the queue with the same, or adds to it."""
    min_nodes: Count = 1
    """For one job."""
    max_nodes: Count | None = None
    """For one job."""
    max_time: Duration | None = None
    """For one job."""
    max_node_hours: Positive | None = None
    """For one job."""
    max_submitted: Count | None = None
    """One user's jobs, queued and running."""
    debug: bool = False
    """Rehearsals go here, and nothing else unless it is named."""
    chaining: bool = True
    """Whether a job may go on in a further one."""
    whole_nodes: bool = False
    """Whether a job gets, and pays for, whole nodes only."""
    node: Node | None = None
    """Where it differs from `cluster.node`."""
    per_node_hour: Positive | None = None
    """Where it differs from `cluster.billing.per_node_hour`."""
    env: Variables = {}
    """Variables for its jobs."""
    unconfirmed: list[str] = []
    """The names of limits that warn and do not refuse."""


class RefusedOption(Section):
    option: str
    """sbatch's long name for it."""
    containing: str = ""
    """Refuse only values that hold this text."""
    reason: str
    """Shown to the user."""
    unconfirmed: bool = False
    """Warn, and do not refuse."""


class Billing(Section):
    unit: str = "node-hours"
    """What costs and `budget` are stated in."""
    per_node_hour: Positive = 1
    """The price of a whole node."""
    shares: list[Literal["gpus", "cores", "memory"]] = []
    """Part of a node pays its largest share of these; with none listed it pays for the whole node."""
    round_up_to_gpus: bool = False
    """Whether that share is rounded up to whole GPUs."""
    cores: Count | None = None
    """What counts as a whole node's cores, where that is more than a job can ask for."""
    memory_gb: Positive | None = None
    """The same for memory."""
    balance_command: Text | None = None
    """The site's command for the allocation's balance, whose output `usage` shows. Only a profile can set it."""


class Purge(Section):
    path: str
    """A folder whose old files the site deletes."""
    days: Count
    """After how long."""


class Storage(Section):
    root: str | None = None
    """The default `root`, if its parent folder exists. `$account` and variables are filled in."""
    purged: list[Purge] = []
    """A root in one of these gets a warning."""
    node_local: list[str] = []
    """Folders that other nodes cannot see. A root in one is refused."""


class Container(Section):
    """Ranks run in it once it has an image."""

    runtime: Literal["apptainer", "singularity", "docker", "podman", "pyxis"] = "apptainer"
    """What starts the image."""
    image: Text | None = None
    """A file, or an address that the runtime can pull."""
    python: Text = "python3"
    """The image's Python."""
    mounts: list[Text] = []
    """Besides the root, the working folder, the data and the model. Each is PATH or SOURCE:TARGET."""
    options: list[Text] = []
    """More options for the runtime."""


class Software(Section):
    module_paths: list[Text] = []
    """For `module use`."""
    site_modules: list[Text] = []
    """The profile's own, which load first. Sites rename modules, so one that is missing only warns."""
    modules: list[Text] = []
    """For `module load`. One that does not load is refused."""
    conda: Text | None = None
    """An environment to activate, by name or path."""
    venv: Text | None = None
    """The path of an environment to activate."""
    container: Container = Container()
    python: Text = "python3"
    """The Python that `stage` builds on."""
    packages: list[Text] = []
    """What `stage` installs besides batchyard's needs."""
    index: Text | None = None
    """A package index that `stage` asks first, also for torch."""
    torch_builds: list[TorchBuild] = []
    """Those that run here, such as `[cu126, cu12*]`. `stage` fetches the first without a `*`. Unset: the vendor's."""


class ClusterSpec(Section):
    name: str = "local"
    """The profile's name."""
    scheduler: Literal["local", "slurm"] = "slurm"
    """Whether runs are submitted, or start on this machine."""
    account: Text | None = None
    """The project that pays. Unset: `$SBATCH_ACCOUNT`."""
    partition: Text | None = None
    """Unset, that of the first queue that fits."""
    qos: Text | None = None
    """Unset, that of the first queue that fits."""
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
    """Variables for the job, such as NCCL's."""
    host: Host | None = None
    """The login node, as ssh knows it. With it, runs are submitted from this machine."""
    transfer_host: Host | None = None
    """Where files go, if not there."""
    software: Software = Software()
    secrets: list[VariableName] = ["HF_TOKEN", "WANDB_API_KEY"]
    """Variables that reach the job, also over ssh, and no file or record. Plain credentials are hidden unlisted."""

    node: Node | None = None
    queues: list[Queue] = []
    """The first that fits a request is chosen."""
    requires_account: bool = False
    """Refuse a job without `cluster.account`."""
    refuses: list[RefusedOption] = []
    """sbatch options that the site does not take."""
    gpu_option: Literal["gres", "gpus-per-node", "gpus-per-task", "none"] = "gres"
    """How Slurm is asked for GPUs. NCCL may need `srun: [--gres-flags=allow-task-sharing]` with `gpus-per-task`."""
    cores_per_gpu: Count | None = None
    """Unless `resources.cpus_per_rank` is set."""
    min_cores_per_gpu: Count | None = None
    """The fewest that the site takes."""
    memory_per_gpu_gb: Positive | None = None
    """Unless `resources.memory_gb` is set."""
    whole_node_srun: list[str] = []
    """Binding options that are valid only when all of a node's GPUs and cores are used."""
    job_scratch_env: list[str] = []
    """Variables to point at a folder of each rank's own, which is removed when the rank ends."""
    requeue: bool = True
    """False where jobs may not requeue; a follow-on job then goes on."""
    internet: bool = False
    """Whether compute nodes can download a model."""
    max_array_size: Count | None = None
    """For all queues. Slurm is asked too."""
    max_submitted: Count | None = None
    """For all queues. Slurm is asked too."""
    storage: Storage = Storage()
    billing: Billing = Billing()


class ResourcesSpec(Section):
    nodes: Count = 1
    """For each run."""
    gpus_per_node: Whole | None = None
    """Unset: a site's whole node, none for `cluster=slurm`, and locally one if there is one."""
    ranks_per_node: Count | None = None
    """Unset: one for each GPU, or 1."""
    cpus_per_rank: Count | None = None
    """Unset: the site's share for the GPUs."""
    memory_gb: Positive | None = None
    """For each node. Unset: the site's share for the GPUs."""
    time: Duration | None = None
    """The limit of each job. Unset: 1h. Local runs have none."""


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
