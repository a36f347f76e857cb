"""Compute any translation metric by its name, by calling the module that implements it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchyard.data_tools import wrong_language
from batchyard.evaluation import own_metrics
from batchyard.evaluation.comet import scoring as comet
from batchyard.evaluation.judges import Judges, OutsideRuns, Sentences
from batchyard.evaluation.metrics import Measured, References, measure, references_by_sentence
from batchyard.spec.errors import RunError
from batchyard.spec.metrics import is_function, metric_of

# The target language of all sentences, or one for each sentence. It is empty where it is not known.
Languages = str | Sequence[str]


class TestSet(NamedTuple):
    sources: Sequence[str] | None
    references: References
    languages: Languages


def measure_systems(
    name: str,
    systems: Sequence[Sequence[str]],
    test_set: TestSet,
    judges: Judges | None,
    *,
    sentence_level: bool = False,
) -> list[Measured]:
    """Compute one metric for each system's translations of a test set.

    Set `sentence_level` if each sentence's score will be used alone, so that BLEU allows for short sentences.
    """
    given = test_set.languages
    languages = [given] * len(systems[0]) if isinstance(given, str) else given
    if name == "wrong_language":
        return _by_language(systems, languages, test_set.references)
    if is_function(name) or metric_of(name).checkpoint:
        return _by_sentence(name, systems, test_set, judges or OutsideRuns())
    if not test_set.references:
        raise RunError(f"{name} needs references, and there are none.")
    language = languages[0] if len(set(languages)) == 1 else ""
    return [measure(name, system, test_set.references, language, sentence_level=sentence_level) for system in systems]


def _mean_of(values: Sequence[float] | np.ndarray, signature: str) -> Measured:
    """Wrap sentence scores as a metric whose corpus score is their mean."""
    statistics = np.column_stack([values, np.ones(len(values))])
    return Measured(float(np.mean(values)), signature, statistics, lambda totals: totals[0] / totals[1])


def _by_language(systems: Sequence[Sequence[str]], languages: Sequence[str], references: References) -> list[Measured]:
    """Compute `wrong_language`: the percentage of each system's outputs that are not in the target language."""
    if not all(languages):
        if not references:
            raise RunError("wrong_language needs the target language, or references that show it.")
        usual = wrong_language.language_of([sentence for stream in references for sentence in stream if sentence])
        languages = [language or usual for language in languages]
    flags = (map(wrong_language.is_wrong, system, languages) for system in systems)
    return [_mean_of([100.0 * flag for flag in own], wrong_language.signature(languages)) for own in flags]


def _by_sentence(name: str, systems: Sequence[Sequence[str]], test_set: TestSet, judges: Judges) -> list[Measured]:
    """Compute COMET or a user's metric. A sentence with several references gets the mean of its scores against each."""
    count, streams = len(systems[0]), test_set.references
    choices = references_by_sentence(streams)
    pairs = [(index, one) for index in range(count) for one in (choices[index] if streams else [None])]
    indices, references = zip(*pairs, strict=True)
    sources = tuple(test_set.sources[index] if test_set.sources else None for index in indices)
    asked = [Sentences(sources, tuple(system[index] for index in indices), references) for system in systems]
    found, signature = (own_metrics if is_function(name) else comet).score(name, asked, judges)
    if len(streams) > 1:
        signature = f"nrefs:{len(streams) if len(pairs) == count * len(streams) else 'var'}|{signature}"
    return [_mean_of(np.bincount(indices, scores) / np.bincount(indices), signature) for scores in found]
