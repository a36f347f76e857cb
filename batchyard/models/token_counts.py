"""Count what a surveyed corpus becomes as tokens, with the job's own encoder and without torch."""

import contextlib
import importlib.util
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.survey import Part, Summary
from batchyard.hpc_tech.imports import call_without_torch
from batchyard.models.plain_tokenizer import PlainTokenizer
from batchyard.models.source import tokenizer_files
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import RunError
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec


class Counts(NamedTuple):
    # The training examples and their tokens. Running text counts in blocks.
    examples: int
    tokens: int
    held_out: int
    # The tokens of the longest example that is within the limit.
    longest: int
    too_long: int
    # How many the encoder leaves out, for each reason.
    dropped: dict[str, int]
    is_exact: bool


def count_tokens(spec: PlannedSpec, data: DataSpec, summary: Summary, limit: int | None) -> Counts | str | None:
    """Return the counts, or why an example cannot be encoded. None where the tokenizer cannot be run here."""
    if not ((folder := tokenizer_files(spec)) and importlib.util.find_spec("tokenizers")):
        return None
    is_plain = (folder / "tokenizer.json").is_file() and not Mixture(data).uses_chat_template(spec.prompt)
    settings = (spec.prompt.model_dump_json(), data.model_dump_json())
    counts = _counted(is_plain, folder, *settings, limit, spec.format_version, summary.parts)
    return counts._replace(is_exact=False) if isinstance(counts, Counts) and summary.estimated else counts


@remembered
def _counted(is_plain: bool, *arguments: Any) -> Counts | str | None:
    return _count(is_plain, *arguments) if is_plain else call_without_torch(_count, is_plain, *arguments)


@remembered
def _tokenizer(is_plain: bool, folder: Path) -> Any:
    """Load the tokenizer, or return None if that fails: the job's Python may have what this one lacks."""
    # `tokenizers` raises nothing narrower.
    with contextlib.suppress(Exception):
        if is_plain:
            return PlainTokenizer(folder)
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return None if tokenizer.eos_token_id is None else tokenizer
    return None


def _count(
    is_plain: bool,
    folder: Path,
    prompt: str,
    data: str,
    limit: int | None,
    format_version: int,
    parts: tuple[Part, ...],
) -> Counts | str | None:
    from batchyard.data_tools.tokenizing import Encoder

    if (tokenizer := _tokenizer(is_plain, folder)) is None:
        return None
    try:
        with _on_one_thread():
            settings = (PromptSpec.model_validate_json(prompt), DataSpec.model_validate_json(data))
            encoder = Encoder(tokenizer, *settings, limit, format_version)
            each = [_count_part(part, encoder, limit) for part in parts]
    except RunError as error:
        return str(error)
    return Counts(
        examples=sum(one.examples for one in each),
        tokens=sum(one.tokens for one in each),
        held_out=sum(one.held_out for one in each),
        longest=max((one.longest for one in each), default=0),
        too_long=sum(one.too_long for one in each),
        dropped=dict(sum((Counter(one.dropped) for one in each), Counter[str]())),
        is_exact=all(one.is_exact for one in each),
    )


def _count_part(part: Part, encoder: Any, limit: int | None) -> Counts:
    """Encode the examples that were drawn, and scale up to the whole part."""
    encoder.dropped.clear()
    lengths = [len(tokens.ids) for _, tokens in encoder.encode(part.drawn)]
    by_count = part.count / max(1, len(part.drawn))
    by_bytes = part.bytes / max(1, sum(example.size for example in part.drawn))
    is_text, longest = encoder.renderers[part.origin].task == "text", max(lengths, default=0)
    examples = round(len(lengths) * (scale := by_bytes if is_text else by_count))
    # Bytes foretell tokens best, unless many of them are in examples that are left out.
    tokens = round(sum(lengths) * (scale if encoder.dropped else by_bytes))
    dropped = Counter({reason: round(count * scale) for reason, count in encoder.dropped.items()})
    if scale != 1 and part.longest:
        # A draw would miss the few that decide the memory, or that are too long.
        encoder.dropped.clear()
        fitting = [len(tokens.ids) for _, tokens in encoder.encode(part.longest)]
        longest = max([longest, *(fitting or [limit or 0])]) if lengths else max(fitting, default=0)
        missed = (encoder.dropped - dropped)[encoder.too_long]
        dropped[encoder.too_long] += missed
        examples -= min(missed, max(0, examples - 1))
    sizes = (0, 0, examples) if part.held_out else (examples, tokens, 0)
    return Counts(*sizes, longest, dropped[encoder.too_long], dropped, scale == 1)


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """Tokenize on one thread: login nodes allow a user few, and a process with threads cannot fork safely."""
    name = "TOKENIZERS_PARALLELISM"
    before, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
