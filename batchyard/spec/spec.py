"""The whole spec of one run."""

from typing import Annotated, Any, Final, Literal, get_args

from pydantic import StringConstraints

from batchyard.spec.cluster import ClusterSpec, Placement, ResourcesSpec
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.dlrm import DlrmSpec
from batchyard.spec.model import DeepSpeedSpec, GenerationSpec, ModelSpec, PeftSpec
from batchyard.spec.monitoring import MonitoringSpec
from batchyard.spec.prepare import PrepareSpec
from batchyard.spec.primus import PrimusSpec
from batchyard.spec.section import Count, Duration, Positive, Section, Text, Variables, Whole
from batchyard.spec.serving import ServingSpec
from batchyard.spec.trainer import TrainerSpec

FORMAT_VERSION: Final = 2
FunctionName = Annotated[str, StringConstraints(pattern=r"^[\w.]+:\w+$")]
Metric = Literal["bleu", "chrf", "chrf++", "ter", "gleu", "nist", "ribes"]
METRIC_TITLES: dict[str, str] = {name: name.upper().replace("CHRF", "chrF") for name in get_args(Metric)}
# Counts of test examples that stand beside a score wherever it is shown.
CAVEATS = {"seen_in_training": "seen in training", "cut_short": "cut short"}


class ActionSpec(Section):
    name: Text
    """Opens the run's id where no experiment does."""
    run: FunctionName
    """The function of the spec and a context, as `module:function`."""
    checks: list[FunctionName] = []
    """Functions of the spec that yield problems before the queue. They must not import torch."""
    disk: FunctionName | None = None
    """Gives the bytes that a run will write, so that a whole sweep's room can be checked."""
    code: Text | None = None
    """The folder with the action's own code, which joins the snapshot. Found from `run` unless given."""
    reads: list[Literal["model", "data", "prompt", "deepspeed"]] = []
    """Sections whose files are located, read and fingerprinted when the run is planned."""
    locate: FunctionName | None = None
    """Does the same for the action's own section: gives the sections that change, and any `fingerprints`."""
    uses: list[str] | None = None
    """The sections and keys besides `reads`, `params` and `env` that change its result, and so its id. Unset: all."""

    @property
    def is_shipped(self) -> bool:
        return self.run.startswith("batchyard.")

    def ignores(self, section: str) -> bool:
        return self.uses is not None and not any(key.partition(".")[0] == section for key in (*self.reads, *self.uses))


class CommandSpec(Section):
    line: Text | None = None
    """What bash runs on every rank."""


class RecoverySpec(Section):
    save_every: Duration = "30m"
    """The longest time between checkpoints."""
    warning: Duration = "2m"
    """How early Slurm warns of the time limit, and at most a quarter of it."""
    max_requeues: Whole = 10
    """Further jobs after the first, for any cause."""
    max_retries: Whole = 3
    """Restarts after machine faults and hangs."""
    hang_after: Duration = "10m"
    """Silence between steps that is a hang; at least ten times the slowest step."""
    slow_phase_limit: Duration = "2h"
    """The same for starting, saving and validating."""


class SweepSpec(Section):
    grid: dict[str, Any] = {}
    """Keys with their lists of values, of which every combination is a point."""
    rows: list[dict[str, Any]] | Text | None = None
    """Points that are not a product: a list, or a YAML or CSV file."""
    throttle: Count | None = None
    """How many tasks of an array run at once."""
    share_node: bool = False
    """Put one-GPU points side by side in one job, for nodes that are billed whole."""
    max_points: Count = 20_000
    """Larger sweeps are refused."""


class Spec(Section):
    format_version: Literal[1, 2] = FORMAT_VERSION
    """That of the run folder. A new run has the latest, whatever a config says."""
    experiment: Text | None = None
    """A file in `conf/experiment/`. Its name opens the run's id."""
    action: ActionSpec
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    prompt: PromptSpec = PromptSpec()
    peft: PeftSpec = PeftSpec()
    deepspeed: DeepSpeedSpec = DeepSpeedSpec()
    trainer: TrainerSpec = TrainerSpec()
    generation: GenerationSpec = GenerationSpec()
    metrics: list[Metric] = ["bleu", "chrf"]
    """What translations are scored by."""
    prepare: PrepareSpec = PrepareSpec()
    serving: ServingSpec = ServingSpec()
    dlrm: DlrmSpec = DlrmSpec()
    primus: PrimusSpec = PrimusSpec()
    command: CommandSpec = CommandSpec()
    params: dict[str, Any] = {}
    """Anything, for your own action."""
    env: Variables = {}
    """Variables for every rank."""

    cluster: ClusterSpec = ClusterSpec()
    resources: ResourcesSpec = ResourcesSpec()
    recovery: RecoverySpec = RecoverySpec()
    monitoring: MonitoringSpec = MonitoringSpec()
    sweep: SweepSpec = SweepSpec()

    root: Text | None = None
    """Where runs go. Unset: `$BATCHYARD_ROOT`, else the site's project space, else `./outputs`."""
    inherit: list[Literal["data", "prompt"]] = []
    """Sections that are taken from the run that `model.name` names, or else `data.path=run:RUN`."""
    then: Text | None = None
    """An experiment to run on each trained model, in the same job."""
    budget: Positive | None = None
    """Refuse a submission that could cost more, in the site's unit."""
    rehearse: bool = False
    """Run a few steps on the debug queue, as a run of its own."""
    skip_checks: list[str] = []
    """The names of checks to overrule."""
    dry_run: bool = False
    """Check, and show the plan, the script and the cost."""
    wait: bool | None = None
    """Stay until the runs end. Unset, only local runs are waited for."""
    fresh: bool = False
    """Start anew beside an earlier equal run."""

    @property
    def learns_noise(self) -> bool:
        """What random weights learn of random tokens is not worth its room on disk, so no model is saved."""
        return bool(self.model.random_weights and self.data.random_examples)


class PlannedSpec(Spec):
    """A spec with its files located and its place on the cluster chosen: what `spec.yaml` holds and actions get."""

    root: Text
    placement: Placement
    fingerprints: dict[str, str] = {}
