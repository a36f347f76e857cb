"""Check a preference run's spec before it is queued. The checks of training apply as well."""

from collections.abc import Iterator

from batchyard.data_tools.checks import check_data
from batchyard.models.checks import check_installed
from batchyard.spec.errors import Problem, nearest
from batchyard.spec.metrics import metric_of
from batchyard.spec.spec import PlannedSpec
from batchyard.training.preference.settings import OWN_KEYS, PreferenceSpec

# These restate TRL's losses, because importing TRL takes seconds. A test compares them with it.
WITH_ANY_DIVERGENCE = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo")
LOSS_TYPES = {
    "dpo": (*WITH_ANY_DIVERGENCE, "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"),
    "cpo": ("sigmoid", "hinge", "ipo", "simpo", "alphapo"),
}
SMOOTHED = {"dpo": ("exo_pair", "robust", "udpo"), "cpo": ("sigmoid", "simpo", "alphapo")}
_SORTING = ("aot", "aot_unpaired")


def check(spec: PlannedSpec) -> Iterator[Problem]:
    settings = PreferenceSpec.of(spec)
    yield from check_installed("preference", "trl", "datasets")
    yield from list(_check_loss_types(settings)) or _check_loss_keys(settings)
    if spec.data.random_examples or not spec.data.preferences:
        fix = "Give a preference file or a generation run as data.path."
        yield Problem("data", None, "has no preference pairs", fix)
    if steps := spec.trainer.cooldown_steps:
        fix = "Leave it out, and give the run a schedule that decays."
        yield Problem("trainer.cooldown_steps", steps, "a preference run cannot branch from a checkpoint", fix)
    if smoothing := spec.trainer.label_smoothing_factor:
        fix = "Leave it out; the loss has its own preference.label_smoothing."
        yield Problem("trainer.label_smoothing_factor", smoothing, "has no effect on a preference loss", fix)
    if settings.disable_dropout and spec.peft.lora_dropout:
        reason, fix = "has no effect, as dropout is turned off", "Add preference.disable_dropout=false."
        yield Problem("peft.lora_dropout", spec.peft.lora_dropout, reason, fix, "peft")
    if spec.trainer.eval_translations:
        yield from _check_references(spec)
    for run_id, earlier in spec.awaited.items():
        if f"run:{run_id}" in (source.path for source in spec.data.all_sources):
            yield from _check_awaited(spec, earlier)


def _check_loss_types(settings: PreferenceSpec) -> Iterator[Problem]:
    key, known = "preference.loss_type", LOSS_TYPES[settings.method]
    for name in settings.loss_types:
        if name in _SORTING:
            reason = "sorts the pairs of a micro-batch, so its result would change with the number of GPUs"
            yield Problem(key, name, reason, "Choose another.")
        elif name not in known:
            yield Problem(key, name, f"is no loss of {settings.method.upper()}", nearest(name, known))
    if settings.method == "cpo" and len(settings.loss_types) > 1:
        yield Problem(key, settings.loss_type, "CPO takes one", "Choose one, or set preference.method=dpo.")


def _check_loss_keys(settings: PreferenceSpec) -> Iterator[Problem]:
    names, method = set(settings.loss_types), settings.method
    other = "cpo" if method == "dpo" else "dpo"
    # For each key: whether it has an effect, and what would give it one.
    needs = dict.fromkeys(OWN_KEYS[other], (False, f"preference.method={other}"))
    needs["label_smoothing"] = (bool(names & set(SMOOTHED[method])), f"the loss_type {' or '.join(SMOOTHED[method])}")
    needs.setdefault("discopop_tau", ("discopop" in names, "the loss_type discopop"))
    needs.setdefault("simpo_gamma", (bool(names & {"simpo", "alphapo"}), "the loss_type simpo or alphapo"))
    needs.setdefault("cpo_alpha", ("alphapo" not in names, "another loss_type than alphapo"))
    is_alpha = settings.f_divergence_type == "alpha_divergence"
    needs.setdefault("f_alpha_divergence_coef", (is_alpha, "preference.f_divergence_type=alpha_divergence"))
    for key, (has_effect, needed) in needs.items():
        if (value := getattr(settings, key)) is not None and not has_effect:
            yield Problem(f"preference.{key}", value, f"has no effect without {needed}", "Leave it out, or set that.")
    if (weights := settings.loss_weights) is not None and len(weights) != len(settings.loss_types):
        yield Problem("preference.loss_weights", weights, "needs one weight for each preference.loss_type")
    if "exo_pair" in names and not settings.label_smoothing:
        yield Problem("preference.loss_type", "exo_pair", "needs smoothing", "Set preference.label_smoothing=0.001.")
    if settings.f_divergence_type not in (None, "reverse_kl") and (unfit := sorted(names - set(WITH_ANY_DIVERGENCE))):
        reason = f"does not go with the loss {unfit[0]}"
        yield Problem("preference.f_divergence_type", settings.f_divergence_type, reason, "Leave it out.")


def _check_references(spec: PlannedSpec) -> Iterator[Problem]:
    summary = check_data(spec, split=True)[0]
    if summary.lacks_references if summary else _awaits_no_references(spec):
        reason, fix = "needs references, and the held-out pairs have none", "Leave it out, or add them to the data."
        yield Problem("trainer.eval_translations", spec.trainer.eval_translations, reason, fix)


def _awaits_no_references(spec: PlannedSpec) -> bool:
    """Tell whether all the held-out pairs will come from earlier runs whose own sources have no references."""

    def has_none(path: str | None) -> bool:
        earlier = spec.awaited.get((path or "").removeprefix("run:"))
        summary = check_data(earlier, split=False)[0] if earlier and earlier.action.data_file else None
        return summary is not None and not any(example.target for part in summary.parts for example in part.drawn)

    sources = [spec.data.validation_source] if spec.data.validation_source else spec.data.all_sources
    return all(has_none(source.path) for source in sources)


def _check_awaited(spec: PlannedSpec, earlier: PlannedSpec) -> Iterator[Problem]:
    """Refuse an earlier run of the pipeline as the data if its output will give no pairs."""
    asked, name = spec.data.preferences, earlier.name or "the run before"
    if not earlier.action.data_file and not earlier.data.preferences:
        yield Problem("data.path", spec.data.path, f"{name} leaves no preference pairs", "Name a generation run.")
    if not (asked and earlier.action.is_shipped and earlier.action.data_file):
        return
    if not earlier.metrics:
        yield Problem("data.path", spec.data.path, f"{name} scores no outputs", "Give it metrics, such as [chrf].")
    elif asked.metric and asked.metric not in earlier.metrics:
        reason = f"is not among the metrics of {name}"
        yield Problem("data.preferences.metric", asked.metric, reason, nearest(asked.metric, earlier.metrics))
    elif (highest := metric_of(metric := asked.metric or earlier.metrics[0]).highest) and asked.min_margin >= highest:
        reason = f"would leave no pairs, as {metric} scores from 0 to {highest}"
        fix = f"Lower it, to {highest / 100:g} for example."
        yield Problem("data.preferences.min_margin", f"{asked.min_margin:g}", reason, fix, "metrics")
    if earlier.generation.num_return_sequences < 2 and not asked.with_reference:
        fix = "Give it generation.num_return_sequences=4, or set data.preferences.with_reference=true."
        yield Problem("data.path", spec.data.path, f"{name} writes one output for a source, and a pair needs two", fix)
