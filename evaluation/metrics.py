"""Each metric as statistics per sentence, from which any sample of the sentences can be scored."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.tokenizers.tokenizer_char import TokenizerChar

from batchyard.console.messages import warn
from batchyard.data_tools import languages, scripts

# One stream of sentences for each reference translation. An empty sentence is a gap in it.
References = Sequence[Sequence[str]]
# The scripts that put no space between words, and for which sacreBLEU has no tokenizer of their own.
_UNSPACED = ("Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii", "Lana", "Tale", "Talu", "Tavt", "Java", "Bali", "Bugi")
_OWN_TOKENIZERS = {"Hani": "zh", "Jpan": "ja-mecab", "Kore": "ko-mecab"} | dict.fromkeys(_UNSPACED, "char")
# Technical texts in these scripts are full of Latin words, so less than half will do.
_LEAST_SHARE, _LEAST_OWN_SHARE, _SAMPLE_SENTENCES = 1 / 3, 0.1, 500
_FEW_SENTENCES = 30


class Measured(NamedTuple):
    score: float
    signature: str
    # A row for each sentence. `from_totals` scores the sum of any rows.
    statistics: np.ndarray
    from_totals: Callable[[np.ndarray], float]


def measure(
    name: str, hypotheses: Sequence[str], references: References, language: str, *, singly: bool = False
) -> Measured:
    """Measure by a metric of words or characters. `singly` is for scores of one sentence, which may be short."""
    # sacreBLEU takes an empty reference for one of no words, and None for a gap.
    choices = [[one for one in row if one.strip()] or [""] for row in zip(*references, strict=True)]
    streams = list(itertools.zip_longest(*choices))
    script = _script_of(streams[0], language)
    bleu, ter = functools.partial(_bleu, script, singly), functools.partial(_ter, script)
    metrics: dict[str, Any] = {"bleu": bleu, "chrf": CHRF, "chrf++": lambda: CHRF(word_order=2), "ter": ter}
    if name == "ter" and script in _UNSPACED and len(hypotheses) > _FEW_SENTENCES:
        warn("TER by characters can take seconds for each long sentence. The other metrics are quick.")
    if name in metrics:
        return _by_sacrebleu(metrics[name](), hypotheses, streams)

    import nltk

    from batchyard.evaluation import nltk_metrics

    tokenizer = bleu().tokenizer
    words = [tokenizer(hypothesis).split() for hypothesis in hypotheses]
    wanted = [[tokenizer(sentence).split() for sentence in row] for row in choices]
    score, rows, from_totals = nltk_metrics.METRICS[name](words, wanted)
    count = "var" if None in streams[-1] else len(streams)
    signature = f"nrefs:{count}|case:mixed|tok:{tokenizer.signature()}|nltk:{nltk.__version__}"
    return Measured(score, signature, np.array(rows, float), from_totals)


def _script_of(references: Sequence[str], language: str) -> str:
    """The script that chooses the tokenizers: the language's if it needs its own, or else that of the references."""
    if (script := scripts.family_of(languages.script_of(language))) in _OWN_TOKENIZERS:
        return script
    sample = " ".join(references[:: len(references) // _SAMPLE_SENTENCES + 1])
    shares = {script: scripts.share_of(script, sample) for script in _OWN_TOKENIZERS}
    # Japanese and Korean are written with Chinese characters too.
    for mixture in ("Jpan", "Kore"):
        if shares[mixture] - shares["Hani"] < _LEAST_OWN_SHARE:
            del shares[mixture]
    script = max(shares, key=shares.__getitem__)
    return script if shares[script] >= _LEAST_SHARE else ""


def _bleu(script: str, singly: bool) -> BLEU:
    try:
        return BLEU(tokenize=_OWN_TOKENIZERS.get(script), effective_order=singly)
    except RuntimeError:
        # Japanese and Korean need MeCab. The signature shows which tokenizer was used.
        return BLEU(tokenize="char", effective_order=singly)


def _ter(script: str) -> TER:
    if script in ("Hani", "Jpan"):
        return TER(normalized=True, asian_support=True)
    ter: Any = TER()
    if script in _UNSPACED:
        # TER takes no choice of tokenizer, and its own splits no other script.
        tercom, characters = ter.tokenizer, TokenizerChar()
        ter.tokenizer, ter.tokenizer_signature = lambda line: tercom(characters(line)), characters.signature()
    return ter


def _by_sacrebleu(metric: Any, hypotheses: Sequence[str], references: Sequence[Sequence[str | None]]) -> Measured:
    # sacreBLEU's public interface gives an interval's width only, and would measure each sentence twice.
    rows = metric._extract_corpus_statistics(hypotheses, references)
    return Measured(
        metric._aggregate_and_compute(rows).score,
        str(metric.get_signature()),
        np.array(rows, float),
        lambda totals: metric._compute_score_from_stats(totals.tolist()).score,
    )
