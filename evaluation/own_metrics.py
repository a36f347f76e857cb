"""Run a user's own metric: a function of sources, hypotheses and references that returns a number for each sentence."""

import contextlib
import hashlib
import inspect
import math
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from batchyard.data_tools.examples import Example
from batchyard.evaluation.judges import Judges, Sentences
from batchyard.spec.errors import RunError
from batchyard.spec.functions import import_function
from batchyard.spec.spec import PlannedSpec

_CONTRACT = "A metric is f(sources, hypotheses, references), and gives a finite number for each sentence."
_TRIAL_SENTENCES = 4


def score(metric: str, systems: Sequence[Sentences], judges: Judges) -> tuple[list[list[float]], str]:
    """Return each system's sentence scores, and a signature that includes a hash of the function's module."""
    # Keep whatever the function prints out of the command's own output, which may be JSON.
    with contextlib.redirect_stdout(sys.stderr), _explained(metric, systems[0]):
        function = import_function(metric)
        given = [function(*map(list, one)) for one in systems]
        given = [list(values) if isinstance(values, Iterator) else values for values in given]
    scores = [_numbers(metric, values, len(one.hypotheses)) for values, one in zip(given, systems, strict=True)]
    source = Path(inspect.getfile(sys.modules[metric.partition(":")[0]])).read_bytes()
    return scores, f"function:{metric}|code:{hashlib.sha256(source).hexdigest()[:10]}"


def try_own_metrics(spec: PlannedSpec, examples: Sequence[Example]) -> None:
    """Call each of the user's metrics on a few sentences, so that a broken one fails before any translating."""
    sources, targets = (
        tuple(getattr(one, side) for one in examples[:_TRIAL_SENTENCES]) for side in ("source", "target")
    )
    for metric in spec.own_metrics if sources else ():
        score(metric, [Sentences(sources, sources, targets if all(targets) else (None,) * len(sources))], spec)


@contextlib.contextmanager
def _explained(metric: str, sentences: Sentences) -> Iterator[None]:
    """Turn an exception in the user's metric into a `RunError` that names its file and line."""
    try:
        yield
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        absent = [name for name in ("sources", "references") if None in getattr(sentences, name)]
        hint = f" There are no {' or '.join(absent)} here, so it was given None for each." if absent else ""
        raise RunError(f"the metric {metric} failed with {type(error).__name__}: {error}{place}.{hint}") from None


def _numbers(metric: str, values: Any, count: int) -> list[float]:
    """Return what the metric gave as floats. Raises `RunError` unless it is one finite number for each sentence."""
    try:
        if isinstance(values, str | Mapping | set):
            raise TypeError
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        raise RunError(f"the metric {metric} gave {values!r:.60}. {_CONTRACT}") from None
    if len(numbers) != count:
        raise RunError(f"the metric {metric} gave {len(numbers):,} numbers for {count:,} sentences. {_CONTRACT}")
    for index, number in enumerate(numbers):
        if not math.isfinite(number):
            raise RunError(f"the metric {metric} gave {number} for sentence {index + 1:,}. {_CONTRACT}")
    return numbers
