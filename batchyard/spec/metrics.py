"""The metrics that runs are ranked by. Each has one line here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class Metric:
    title: str
    # What it is computed from: translations and their references, or a model's own predictions.
    needs: Literal["references", "model"]
    lower_is_better: bool = False
    # The package that computes it from references.
    package: str = "sacrebleu"
    # For a mean over a model's own tokens, the figure that counts those.
    tokens: str | None = None

    @property
    def sign(self) -> int:
        """Give the factor that makes a better value the larger one."""
        return -1 if self.lower_is_better else 1


METRICS = {
    "eval_loss": Metric("validation loss", "model", lower_is_better=True, tokens="eval_tokens"),
    "bleu": Metric("BLEU", "references"),
    "chrf": Metric("chrF", "references"),
    "chrf++": Metric("chrF++", "references"),
    "ter": Metric("TER", "references", lower_is_better=True),
    "gleu": Metric("GLEU", "references", package="nltk"),
    "nist": Metric("NIST", "references", package="nltk"),
    "ribes": Metric("RIBES", "references", package="nltk"),
    "perplexity": Metric("perplexity", "model", lower_is_better=True, tokens="tokens"),
    "bits_per_byte": Metric("bits/byte", "model", lower_is_better=True),
    "auroc": Metric("AUROC", "model"),
}
# Those that the key `metrics` chooses among, with their titles.
TRANSLATION_METRICS = {name: metric.title for name, metric in METRICS.items() if metric.needs == "references"}
if TYPE_CHECKING:
    TranslationMetric = str
else:
    TranslationMetric = Literal[*TRANSLATION_METRICS]
# Counts of test examples that stand beside a score wherever it is shown.
CAVEATS = {"seen_in_training": "seen in training", "cut_short": "cut short"}


def metric_of(figure: str) -> Metric:
    """Give the metric of a run's figure, such as `eval_chrf`. Of a user's own figures, only a loss is better low."""
    own = Metric(figure, "model", lower_is_better=figure.endswith("loss"))
    return METRICS.get(figure) or METRICS.get(figure.removeprefix("eval_"), own)
