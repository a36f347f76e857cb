"""Try the model's own tokenizer and chat template on one example of each shape, before the queue."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchyard.data_tools.checks import Summary
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.rendering import special_tokens
from batchyard.hpc_tech.imports import call_without_torch
from batchyard.models.checks import check_installed, model_shape
from batchyard.models.end_tokens import check_end_tokens
from batchyard.models.source import tokenizer_files
from batchyard.runs import files
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Problem, RunError
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

_SMALLER = "Use the model's own tokenizer, or resize its embeddings first."


class _Trial(NamedTuple):
    highest: int
    # The special tokens that examples end with, and all special tokens.
    ends: dict[int, str]
    special: list[int]


def check_tokenizer(spec: PlannedSpec, summary: Summary | None) -> Iterator[Problem]:
    folder, shape = tokenizer_files(spec), model_shape(spec)
    # A run of format 1 goes on as it began.
    if not (summary and summary.samples and folder) or spec.format_version == 1:
        return
    embeddings, mixture = shape.vocabulary if shape else sys.maxsize, Mixture(spec.data)
    if (size := _vocabulary_size(folder)) > embeddings:
        reason = f"its tokenizer has {size:,} tokens, and the model embeddings for only {embeddings:,}"
        yield Problem("model.name", spec.model.name, reason, _SMALLER, "model")
        return
    # Only a chat template is worth the seconds that Transformers takes to import.
    if mixture.uses_chat_template(spec.prompt) and not any(check_installed("train", "transformers")):
        settings = (spec.prompt.model_dump_json(), spec.data.model_dump_json(exclude={"max_length"}))
        trial = _tried(folder, *settings, summary.samples)
        if isinstance(trial, str):
            yield Problem("model.name", spec.model.name, trial, check="chat-template")
        elif trial and trial.highest >= embeddings:
            reason = "its chat template writes a token that has no embedding"
            yield Problem("model.name", spec.model.name, reason, _SMALLER, "chat-template")
        elif trial and not spec.action.ignores("trainer"):
            yield from check_end_tokens(spec, trial.ends, trial.special)


@remembered
def _vocabulary_size(folder: Path) -> int:
    """Count the tokens that plain text may give. Added ones, as for images, may rightly lack an embedding."""
    return len((files.read_json(folder / "tokenizer.json") or {}).get("model", {}).get("vocab", ()))


@remembered
def _tried(*arguments: Any) -> _Trial | str | None:
    return call_without_torch(_try, *arguments)


def _try(folder: Path, prompt: str, data: str, samples: tuple[Example, ...]) -> _Trial | str | None:
    """Encode the samples, and return what tokens they gave or why they cannot be encoded."""
    import transformers

    from batchyard.data_tools.tokenizing import Encoder

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        encoder = Encoder(tokenizer, PromptSpec.model_validate_json(prompt), DataSpec.model_validate_json(data))
        encoded = [tokens.ids.tolist() for _, tokens in encoder.encode(samples)]
    except RunError as error:
        return str(error)
    except (OSError, ValueError, ImportError):
        # The job's Python may have what this one lacks.
        return None
    special = special_tokens(tokenizer)
    ends = {ids[-1]: special[ids[-1]] for ids in encoded if ids[-1] in special}
    return _Trial(max(map(max, encoded), default=0), ends, sorted(special))
