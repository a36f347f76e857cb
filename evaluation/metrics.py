"""BLEU, chrF, TER and NLTK's metrics, with the statistics of each sentence that bootstrap resampling needs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.tokenizers.tokenizer_char import TokenizerChar

from batchyard.console.messages import warn
from batchyard.data_tools import languages, scripts

# One list of sentences for each reference translation. An empty string means that this sentence has none there.
References = Sequence[Sequence[str]]
# The scripts that put no space between words, and for which sacreBLEU has no tokenizer of their own.
_UNSPACED = ("Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii", "Lana", "Tale", "Talu", "Tavt", "Java", "Bali", "Bugi")
_OWN_TOKENIZERS = {"Hani": "zh", "Jpan": "ja-mecab", "Kore": "ko-mecab"} | dict.fromkeys(_UNSPACED, "char")
# Technical texts in these scripts are full of Latin words, so a third of the letters is enough to choose a script.
_LEAST_SHARE, _LEAST_OWN_SHARE, _SAMPLE_SENTENCES = 1 / 3, 0.1, 500
_FEW_SENTENCES = 30


class Measured(NamedTuple):
    """One system's corpus score by one metric, and the statistics from which any resample can be scored."""

    score: float
    signature: str
    # A row for each sentence. `from_totals` turns the sum of any of these rows into a score.
    statistics: np.ndarray
    from_totals: Callable[[np.ndarray], float]


def references_by_sentence(references: References) -> list[list[str]]:
    """List each sentence's non-empty references. A sentence that has none gets one empty reference."""
    return [[one for one in row if one.strip()] or [""] for row in zip(*references, strict=True)]


def measure(
    name: str, hypotheses: Sequence[str], references: References, language: str, *, sentence_level: bool = False
) -> Measured:
    """Compute a sacreBLEU or NLTK metric. With `sentence_level`, BLEU skips the n-gram orders that a sentence lacks."""
    # sacreBLEU reads "" as a reference with no words, and None as a missing one, so the streams are padded with None.
    choices = references_by_sentence(references)
    streams = list(itertools.zip_longest(*choices))
    script = _script_of(streams[0], language)
    bleu, ter = functools.partial(_bleu, script, sentence_level), functools.partial(_ter, script)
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
    """Return the writing script that decides the tokenizer, or "" for the default tokenizer.

    The target language's script is used if it needs its own tokenizer. Otherwise the references' letters decide.
    """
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


def _bleu(script: str, sentence_level: bool) -> BLEU:
    try:
        return BLEU(tokenize=_OWN_TOKENIZERS.get(script), effective_order=sentence_level)
    except RuntimeError:
        # Japanese and Korean need MeCab. The signature shows which tokenizer was used.
        return BLEU(tokenize="char", effective_order=sentence_level)


def _ter(script: str) -> TER:
    if script in ("Hani", "Jpan"):
        return TER(normalized=True, asian_support=True)
    ter: Any = TER()
    if script in _UNSPACED:
        # TER has no tokenizer option, and its own tokenizer does not split these scripts.
        tercom, characters = ter.tokenizer, TokenizerChar()
        ter.tokenizer, ter.tokenizer_signature = lambda line: tercom(characters(line)), characters.signature()
    return ter


def _by_sacrebleu(metric: Any, hypotheses: Sequence[str], references: Sequence[Sequence[str | None]]) -> Measured:
    # These methods are private. The public ones give only an interval's width, and would process each sentence twice.
    rows = metric._extract_corpus_statistics(hypotheses, references)
    return Measured(
        metric._aggregate_and_compute(rows).score,
        str(metric.get_signature()),
        np.array(rows, float),
        lambda totals: metric._compute_score_from_stats(totals.tolist()).score,
    )
