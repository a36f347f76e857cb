"""Try the model's own tokenizer and chat template on one example of each shape, before the queue."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from batchyard.data_tools.checks import Summary
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.hpc_tech.imports import hidden
from batchyard.models.checks import check_installed, model_shape
from batchyard.models.source import tokenizer_files
from batchyard.runs import files
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Problem, RunError
from batchyard.spec.spec import PlannedSpec

_SMALLER = "Use the model's own tokenizer, or resize its embeddings first."


def check_tokenizer(spec: PlannedSpec, summary: Summary | None) -> Iterator[Problem]:
    folder, shape = tokenizer_files(spec), model_shape(spec)
    if not (summary and summary.samples and folder):
        return
    embeddings, mixture = shape.vocabulary if shape else sys.maxsize, Mixture(spec.data)
    if (size := _vocabulary_size(folder)) > embeddings:
        reason = f"its tokenizer has {size:,} tokens, and the model embeddings for only {embeddings:,}"
        yield Problem("model.name", spec.model.name, reason, _SMALLER, "model")
        return
    is_chat = "chat" in mixture.tasks or any(
        mixture.prompt_of(name, spec.prompt).chat_template for name in mixture.parts
    )
    # Only a chat template is worth the seconds that Transformers takes to import.
    if is_chat and not any(check_installed("train", "transformers")):
        settings = (spec.prompt.model_dump_json(), spec.data.model_dump_json(exclude={"max_length"}))
        if fault := _tried(folder, *settings, summary.samples, embeddings):
            yield Problem("model.name", spec.model.name, fault, check="chat-template")


@functools.cache
def _vocabulary_size(folder: Path) -> int:
    """Count the tokens that plain text may give. Added ones, as for images, may rightly lack an embedding."""
    return len((files.read_json(folder / "tokenizer.json") or {}).get("model", {}).get("vocab", ()))


@functools.lru_cache(maxsize=64)
def _tried(*arguments: object) -> str | None:
    if "transformers" in sys.modules:
        return _try(*arguments)  # type: ignore[arg-type]
    # In a process of its own: Transformers would not find torch later, once it has been imported without.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_try_without_torch, *arguments).result()


def _try_without_torch(*arguments: object) -> str | None:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    with hidden("torch"):
        return _try(*arguments)  # type: ignore[arg-type]


def _try(folder: Path, prompt: str, data: str, samples: tuple[Example, ...], embeddings: int) -> str | None:
    import transformers

    from batchyard.data_tools.tokenizing import Encoder

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        encoder = Encoder(tokenizer, PromptSpec.model_validate_json(prompt), DataSpec.model_validate_json(data))
        highest = max((int(tokens.ids.max()) for _, tokens in encoder.encode(samples)), default=0)
    except RunError as error:
        return str(error)
    except (OSError, ValueError, ImportError):
        # The job's Python may have what this one lacks.
        return None
    return f"its chat template writes a token that has no embedding. {_SMALLER}" if highest >= embeddings else None
