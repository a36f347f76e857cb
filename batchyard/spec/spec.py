"""The whole spec of one run."""

from typing import TYPE_CHECKING, Any, Final, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from batchyard.spec.actions import ActionSpec, import_settings, shipped_sections
from batchyard.spec.cluster import ClusterSpec, Placement, ResourcesSpec
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.metrics import LEARNED_METRICS, MetricModels, TranslationMetric, is_function
from batchyard.spec.model import DeepSpeedSpec, GenerationSpec, ModelSpec, PeftSpec
from batchyard.spec.monitoring import MonitoringSpec
from batchyard.spec.section import Count, Duration, Positive, Section, Text, Variables, Whole
from batchyard.spec.settings import Settings, StoredSettings
from batchyard.spec.trainer import TrainerSpec

FORMAT_VERSION: Final = 2


class RecoverySpec(Section):
    save_every: Duration = "30m"
    """The longest time between checkpoints."""
    warning: Duration = "2m"
    """How long before the time limit a job is told to save: at most a quarter of the limit."""
    max_requeues: Whole = 10
    """How many further jobs a run may take after its first, for any cause."""
    max_retries: Whole = 3
    """How often a run is restarted after machine faults and hangs."""
    hang_after: Duration = "10m"
    """How long a silence between steps counts as a hang. It is at least ten times the slowest step."""
    connect_limit: Duration = "150s"
    """How long after the first rank the others may take to start, and then to connect."""
    slow_phase_limit: Duration = "2h"
    """How long a silence counts as a hang while loading, saving or validating."""
    stop_diverged: bool = True
    """Save and fail once the loss has [plainly diverged](training.md#a-loss-that-explodes). Otherwise only warn."""


class SweepSpec(Section):
    grid: dict[str, Any] = {}
    """Keys with their lists of values, of which every combination is a point."""
    rows: list[dict[str, Any]] | Text | None = None
    """Points that are not a product: a list, or a YAML or CSV file."""
    throttle: Count | None = None
    """How many tasks of a job array may run at once."""
    share_node: bool = False
    """Put one-GPU points side by side in one job, for nodes that are billed whole."""
    max_points: Count = 20_000
    """A sweep with more points than this is refused."""


class Spec(Section):
    # Actions bring sections of their own.
    model_config = ConfigDict(extra="allow")

    format_version: Literal[1, 2] = FORMAT_VERSION
    """The version of the run folder's format. A new run has the latest, whatever a config says."""
    experiment: Text | None = None
    """The name of a file in `conf/experiment/`. The run's id starts with it."""
    name: Text | None = None
    """A label for the run or its sweep, which is not part of the id. In a pipeline, each run has its entry's name."""
    pipeline: dict[str, dict[str, Any] | None] = {}
    """Named runs, each with its own keys, that use each other's results. See [pipelines](pipelines.md)."""
    action: ActionSpec
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    prompt: PromptSpec = PromptSpec()
    peft: PeftSpec = PeftSpec()
    deepspeed: DeepSpeedSpec = DeepSpeedSpec()
    trainer: TrainerSpec = TrainerSpec()
    generation: GenerationSpec = GenerationSpec()
    metrics: list[TranslationMetric] = ["bleu", "chrf"]
    """What translations are scored by: [batchyard's metrics](scores.md#metrics), or your own as `module:function`."""
    metric_models: MetricModels = {}
    """For `comet`, `cometkiwi` or `xcomet`, [another checkpoint](scores.md#comet): a Hub id, a folder or a file."""
    params: dict[str, Any] = {}
    """Any values that your own action or script reads."""
    env: Variables = {}
    """Environment variables for every rank."""

    cluster: ClusterSpec = ClusterSpec()
    resources: ResourcesSpec = ResourcesSpec()
    recovery: RecoverySpec = RecoverySpec()
    monitoring: MonitoringSpec = MonitoringSpec()
    sweep: SweepSpec = SweepSpec()

    root: Text | None = None
    """The folder that holds the runs. Unset: `$BATCHYARD_ROOT`, else the site's project space, else `./outputs`."""
    inherit: list[Literal["data", "prompt"]] = []
    """The sections to take from the run that `model.name` names, or else from that of `data.path=run:RUN`."""
    then: Text | None = None
    """An experiment to run on each trained model, in the same job."""
    budget: Positive | None = None
    """Refuse a submission that could cost more than this, in the site's unit."""
    rehearse: bool = False
    """Run a few steps on the debug queue, as a run of its own."""
    skip_checks: list[str] = []
    """The names of checks to overrule."""
    dry_run: bool = False
    """Only check the spec, and show the plan, the job script and the cost."""
    wait: bool | None = None
    """Wait until the runs end. Unset: only local runs are waited for."""
    fresh: bool = False
    """Start a new run even if an equal one exists. The earlier one is kept."""

    @model_validator(mode="after")
    def _type_sections(self) -> Self:
        """Keep the action's own sections, and any other action's in which something is set."""
        sections, own = self.sections, self.action.settings
        for name in (*own, *(name for name in sections if name not in own)):
            section: Any = sections.get(name, {})
            if not isinstance(section, Settings):
                kind = shipped_sections().get(name)
                section = (import_settings(name, kind) if kind else StoredSettings).model_validate(section)
            sections[name] = section
            if name not in own and not section.model_dump(exclude_defaults=True):
                del sections[name]
        if more := [name for one in self.own_sections for name in one.reads() if name not in self.action.reads]:
            vars(self)["action"] = self.action.model_copy(update={"reads": [*self.action.reads, *more]})
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name in self.__pydantic_extra__ or name not in shipped_sections():
                return super().__getattr__(name)
            return import_settings(name, shipped_sections()[name])()

    @property
    def sections(self) -> dict[str, Settings]:
        """The sections that belong to actions, by name."""
        assert self.model_extra is not None
        return self.model_extra

    @property
    def own_sections(self) -> list[Settings]:
        return [self.sections[name] for name in self.action.settings]

    def with_users_classes(self) -> Self:
        """Return a copy whose sections have their user's classes, which are not imported to read a stored spec."""
        stored = {name: found for name, found in self.sections.items() if isinstance(found, StoredSettings)}
        kinds = {name: import_settings(name, kind) for name, kind in self.action.settings.items() if name in stored}
        return self.model_copy(update={name: kind(**stored[name].model_dump()) for name, kind in kinds.items()})

    @property
    def label(self) -> str | None:
        """Return `name`, or else the name that the run has in trackers."""
        return self.name or self.trainer.run_name

    @property
    def shell_line(self) -> str | None:
        return next(filter(None, (section.shell_line() for section in self.own_sections)), None)

    @property
    def runs_our_model(self) -> bool:
        """Whether batchyard's own code runs the model, and not a user's action or script."""
        return self.action.is_shipped and "model" in self.action.reads and not self.shell_line

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The values that define an action's own loss, by key. The usual loss over tokens has none."""
        return {key: value for section in self.own_sections for key, value in section.loss_settings(self).items()}

    @property
    def first_step(self) -> int:
        """The step that training starts from, which is 0 except in a cooldown."""
        return (self.model.step or 0) if self.trainer.cooldown_steps else 0

    @property
    def used_metrics(self) -> list[str]:
        """The key `metrics`, or an empty list if the action scores nothing by it."""
        used = self.action.used_keys(translates=bool(self.trainer.eval_translations))
        return self.metrics if "metrics" in used else []

    @property
    def own_metrics(self) -> list[str]:
        return list(filter(is_function, self.used_metrics))

    @property
    def learned_metrics(self) -> list[str]:
        return [name for name in self.used_metrics if name in LEARNED_METRICS]

    @property
    def needed_environments(self) -> set[str]:
        """Name the side environments that the run needs."""
        own = (section.needed_environments() for section in self.own_sections)
        return set(["comet"] if self.learned_metrics else []).union(*own)

    @property
    def leaves_model(self) -> bool:
        action = self.action
        has_one = action.copies or (action.trains and (action.leaves is not None or "model" in action.reads))
        return has_one and not self.learns_noise and all(section.leaves_output() for section in self.own_sections)

    @property
    def leaves_data(self) -> bool:
        action = self.action
        is_listed = action.trains if action.leaves is None else "data" in action.leaves
        has_some = action.data_file or (self.data.validation and not self.data.random_examples)
        return bool(is_listed and has_some) and all(section.leaves_output() for section in self.own_sections)

    @property
    def learns_noise(self) -> bool:
        """Whether random weights are trained on random tokens. No model is then saved."""
        return bool(self.model.random_weights and self.data.random_examples)


class PlannedSpec(Spec):
    """A spec with its files located and its place on the cluster chosen: what `spec.yaml` holds and actions get."""

    root: Text
    placement: Placement
    fingerprints: dict[str, str] = {}
    # The Python of each side environment.
    environments: dict[str, str] = {}
    # The specs of the runs before it that have not left their files yet, by id. Only the checks use them.
    awaited: dict[str, "PlannedSpec"] = Field(default_factory=dict, exclude=True, repr=False)
