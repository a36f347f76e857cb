"""The metrics that runs are ranked by. Each has one line here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from batchyard.spec.errors import nearest


@dataclass(frozen=True)
class Metric:
    title: str
    # What it is computed from: translations with their references, with their sources or alone, or a model's own
    # predictions.
    needs: Literal["references", "sources", "translations", "model"]
    lower_is_better: bool = False
    # The package of batchyard's own environment that scoring needs.
    package: str = "sacrebleu"
    # For a mean over a model's own tokens, the figure that counts those.
    tokens: str | None = None
    # For a learned metric, the COMET checkpoint that is used unless `metric_models` names another.
    checkpoint: str | None = None
    # How many decimals are shown.
    digits: int = 2
    # For a score that runs from 0 to a known value, that value.
    highest: int | None = None

    @property
    def sign(self) -> int:
        """The factor that makes a better value the larger one."""
        return -1 if self.lower_is_better else 1


METRICS = {
    "eval_loss": Metric("validation loss", "model", lower_is_better=True, tokens="eval_tokens"),
    "bleu": Metric("BLEU", "references", highest=100),
    "chrf": Metric("chrF", "references", highest=100),
    "chrf++": Metric("chrF++", "references", highest=100),
    "ter": Metric("TER", "references", lower_is_better=True),
    "gleu": Metric("GLEU", "references", package="nltk", highest=100),
    "nist": Metric("NIST", "references", package="nltk"),
    "ribes": Metric("RIBES", "references", package="nltk", highest=100),
    "comet": Metric("COMET", "references", checkpoint="Unbabel/wmt22-comet-da", digits=4, highest=1),
    "cometkiwi": Metric("CometKiwi", "sources", checkpoint="Unbabel/wmt22-cometkiwi-da", digits=4, highest=1),
    "xcomet": Metric("XCOMET", "sources", checkpoint="Unbabel/XCOMET-XL", digits=4, highest=1),
    "wrong_language": Metric("wrong language %", "translations", lower_is_better=True, package="py3langid"),
    "perplexity": Metric("perplexity", "model", lower_is_better=True, tokens="tokens"),
    "bits_per_byte": Metric("bits/byte", "model", lower_is_better=True),
    "auroc": Metric("AUROC", "model"),
}
# Those that the key `metrics` chooses among, with their titles. It also takes a user's `module:function`.
TRANSLATION_METRICS = {name: metric.title for name, metric in METRICS.items() if metric.needs != "model"}
LEARNED_METRICS = tuple(name for name, metric in METRICS.items() if metric.checkpoint)
# Counts of test examples that stand beside a score wherever it is shown.
CAVEATS = {"seen_in_training": "seen in training", "cut_short": "cut short"}
# The endings of the figures that go with a score NAME, such as NAME_low.
_BESIDE = re.compile(r"_(low|high|signature|baseline|difference|p|before|mean|best)$")


def is_function(name: str) -> bool:
    """Tell whether a metric is a user's own, `module:function`."""
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def metric_of(figure: str) -> Metric:
    """Return the metric of a run's figure, such as `eval_chrf`.

    For a user's own figure, lower is better only if its name ends in `loss`, or for a `module:function` also in `error`
    or `errors`.
    """
    if is_function(figure):
        is_bad = figure.endswith(("loss", "error", "errors"))
        return Metric(figure.partition(":")[2], "translations", lower_is_better=is_bad, digits=4)
    own = Metric(figure, "model", lower_is_better=figure.endswith("loss"))
    return METRICS.get(figure) or METRICS.get(figure.removeprefix("eval_"), own)


def why_losses_differ(settings: Sequence[Mapping[str, object]]) -> str | None:
    """Say why runs with these `loss_settings` cannot be ranked by their loss, or return None if they can."""
    names = (name for own in settings for name in own)
    key = next((name for name in names if any(own.get(name) != settings[0].get(name) for own in settings)), None)
    return key and f"differ in {key}, so their losses cannot be compared"


def functions_among(figures: Mapping[str, object]) -> list[str]:
    """Return the user's own metrics, as `module:function`, that a run's figures hold scores of."""
    stems = {name: _BESIDE.sub("", name) for name in figures if is_function(name)}
    return [name for name, stem in stems.items() if stem == name or not figures.keys() & {stem, f"{stem}_best"}]


def checkpoint_name(metric: str, chosen: Mapping[str, str]) -> str:
    return chosen.get(metric) or str(METRICS[metric].checkpoint)


def why_no_metric(name: str) -> str | None:
    """Return the fix for a name that is no metric of translations, and None for one that is."""
    if name in TRANSLATION_METRICS or is_function(name):
        return None
    return f"{nearest(name, TRANSLATION_METRICS)} Your own is module:function."


def _known(name: object) -> object:
    if fix := why_no_metric(str(name)):
        raise ValueError(f"not a choice. {fix}")
    return name


def _all_learned(models: dict[str, str]) -> dict[str, str]:
    for name in models.keys() - set(LEARNED_METRICS):
        raise ValueError(f"{name} takes no checkpoint. {nearest(name, LEARNED_METRICS)}")
    return models


if TYPE_CHECKING:
    _Shipped = str
else:
    _Shipped = Literal[tuple(TRANSLATION_METRICS)]
TranslationMetric = Annotated[_Shipped | str, BeforeValidator(_known)]
MetricModels = Annotated[dict[str, str], AfterValidator(_all_learned)]
