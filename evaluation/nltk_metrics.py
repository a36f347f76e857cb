"""GLEU and RIBES from 0 to 100, and NIST on its own scale.

NLTK computes the scores. It keeps no statistics for each sentence, so those that resampling needs are gathered here.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from nltk.translate.gleu_score import corpus_gleu, sentence_gleu
from nltk.translate.nist_score import corpus_nist, nist_length_penalty
from nltk.translate.ribes_score import sentence_ribes
from nltk.util import everygrams, ngrams

Words = list[str]
# The corpus score, each sentence's statistics, and the function that scores a sum of those.
Result = tuple[float, Sequence[Sequence[float]], Callable[[np.ndarray], float]]
_GLEU_ORDER, _NIST_ORDER = 4, 5


def _percentage(totals: np.ndarray) -> float:
    return float(100 * totals[0] / totals[1]) if totals[1] else 0.0


def _gleu(hypotheses: list[Words], references: list[list[Words]]) -> Result:
    rows = []
    for hypothesis, choices in zip(hypotheses, references, strict=True):
        scored = [(sentence_gleu([choice], hypothesis), choice) for choice in choices if choice or hypothesis]
        score, best = max(scored, key=lambda pair: pair[0], default=(0.0, []))
        count = sum(max(0, len(hypothesis) - order, len(best) - order) for order in range(_GLEU_ORDER))
        rows.append([score * count, count])
    return 100 * corpus_gleu(references, hypotheses), rows, _percentage


def _ribes(hypotheses: list[Words], references: list[list[Words]]) -> Result:
    rows = [[sentence_ribes(choices, words), 1] for words, choices in zip(hypotheses, references, strict=True)]
    return _percentage(np.sum(rows, axis=0)), rows, _percentage


def _nist(hypotheses: list[Words], references: list[list[Words]]) -> Result:
    """Compute NIST. In a resample, each n-gram keeps the weight that it has in the whole test set."""
    sentences = [choice for choices in references for choice in choices]
    # NLTK divides by the number of n-grams of each order, which is 0 for an order longer than every hypothesis.
    order = min(_NIST_ORDER, max(map(len, hypotheses)))
    if not order or not any(map(all, references)):
        return 0.0, [[0, 0]] * len(hypotheses), _percentage
    counts = Counter(gram for sentence in sentences for gram in everygrams(sentence, 1, order))
    counts[()] = sum(map(len, sentences))

    def closest(words: Words, choices: list[Words], length: int) -> list[float]:
        found, candidates = Counter(ngrams(words, length)), []
        for choice in choices:
            shared = found & Counter(ngrams(choice, length))
            information = sum(math.log2(counts[gram[:-1]] / counts[gram]) * times for gram, times in shared.items())
            candidates.append([information, found.total(), len(choice), len(words)])
        return max(candidates)

    def from_totals(totals: np.ndarray) -> float:
        information, found, wanted_length, length = totals.reshape(order, 4).T
        penalty = nist_length_penalty(max(wanted_length.sum(), 1), length.sum())
        return float(np.sum(information / np.maximum(found, 1)) * penalty)

    rows = [
        [value for length in range(1, order + 1) for value in closest(words, choices, length)]
        for words, choices in zip(hypotheses, references, strict=True)
    ]
    return corpus_nist(references, hypotheses, order), rows, from_totals


METRICS = {"gleu": _gleu, "nist": _nist, "ribes": _ribes}
