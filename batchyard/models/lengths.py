"""How long a spec's examples are in tokens, before the queue. The tokenizer runs only where bytes leave a doubt."""

import hashlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchyard.data_tools.checks import Summary, found_once
from batchyard.data_tools.corpus import Corpus, content_key
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.models.checks import model_shape
from batchyard.models.source import tokenizer_files
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

# About what a chat template adds to a turn. Rendering it would take Transformers, and with it torch.
_TOKENS_A_TURN = 5


class Measured(NamedTuple):
    # Of the examples that are within the limit.
    longest: int
    too_long: int


class Lengths:
    """The lengths of training examples, or with `split=False` those of test examples with their references."""

    def __init__(self, spec: PlannedSpec, summary: Summary | None, *, split: bool) -> None:
        self._spec, self._summary, self._split = spec, summary, split
        mixture = Mixture(spec.data)
        self.is_blocks = mixture.tasks == {"text"} or bool(spec.data.random_examples)
        self.has_blocks = self.is_blocks or "text" in mixture.tasks
        shape = model_shape(spec)
        self._positions = shape.positions if shape and "positions" not in spec.skip_checks else None
        self._limit = (spec.data.max_length if split else None) or self._positions
        wrappings = (_wrapping_of(mixture.prompt_of(name, spec.prompt)) for name in mixture.parts)
        self._wrapping, self._turns = max(wrappings, key=lambda found: len(found[0]))

    @property
    def at_most(self) -> int:
        """Bound the longest by its bytes, since no token is shorter than one."""
        if self.is_blocks or not self._summary:
            return self._spec.data.block_length
        return max(self._block, min(self._bytes, self._limit or self._bytes))

    @property
    def longest(self) -> int:
        return self.at_most if self.is_blocks or not self._summary else max(self._block, self._measured.longest)

    @property
    def _block(self) -> int:
        return self._spec.data.block_length * self.has_blocks

    def check(self) -> Iterator[Problem]:
        """Count the examples that are too long: training leaves them out, and an evaluation cannot score them."""
        if self.is_blocks or not (self._summary and self._limit) or self._bytes <= self._limit:
            return
        count, total = self._measured.too_long, self._summary.examples + self._summary.held_out
        is_own = self._split and self._spec.data.max_length
        limit = f"data.max_length={self._limit}" if is_own else f"the model's {self._limit:,} positions"
        reason = f"{'all' if count == total else f'about {count:,} of the'} {total:,} examples are longer than {limit}"
        fix = "Raise it, or leave it unset." if is_own else "Split them, or use a model with more positions."
        if count and not self._split:
            yield Problem("data", None, reason, fix, "positions")
        elif count == total:
            yield Problem("data", None, reason, fix, "length")
        elif count:
            yield Problem("data", None, f"{reason}, and are left out", fix, "length", "warning")

    @property
    def _bytes(self) -> int:
        assert self._summary
        return self._summary.longest_bytes + len(self._wrapping.encode()) + _TOKENS_A_TURN * self._turns + 2

    @property
    def _measured(self) -> Measured:
        spec, folder = self._spec, tokenizer_files(self._spec)
        if not (folder and (file := folder / "tokenizer.json").is_file() and importlib.util.find_spec("tokenizers")):
            # Few tokenizers make as much as a token of every two bytes.
            return Measured(min(self._bytes // 2, self.at_most), 0)
        data = (spec.data.model_dump_json(exclude={"max_length"}), spec.fingerprints["data"], spec.format_version)
        return _measure(*data, spec.root, self._split, not spec.dry_run, file, self._wrapping, self._turns, self._limit)


def _wrapping_of(prompt: PromptSpec) -> tuple[str, int]:
    """Give about the text that a prompt puts around an example, and the turns of a chat template that it takes."""
    template, shots = (
        max((*(prompt.templates or [""]), *(prompt.backward_templates or ())), key=len),
        prompt.shot_pairs or [],
    )
    template = re.sub(r"\{input}|\{output}|_language}|\{", "", template)
    text = " ".join([prompt.system or "", template, *(" ".join([template, *pair]) for pair in shots)])
    return text, (2 * len(shots) + 3) * prompt.chat_template


@remembered
def _measure(
    data_json: str,
    fingerprint: str,
    format_version: int,
    root: str,
    split: bool,
    remember: bool,
    tokenizer_file: Path,
    wrapping: str,
    turns: int,
    limit: int | None,
) -> Measured:
    def find(examples: Iterator[Example]) -> Measured:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # With the end token.
        wrapped, longest, too_long = len(tokenizer.encode(wrapping.strip())) + 1, 1, 0
        for example in examples:
            around = wrapped + _TOKENS_A_TURN * (len(example.messages) or turns)
            if example.source and example.size + around > longest:
                texts = [text for _, text in example.messages] or [example.source, example.target]
                texts += [example.details] if example.details else []
                length = around + len(tokenizer.encode(" ".join(texts), add_special_tokens=False))
                if limit and length > limit:
                    too_long += 1
                else:
                    longest = max(longest, length)
        return Measured(longest, too_long)

    data, digest = DataSpec.model_validate_json(data_json), hashlib.sha256(tokenizer_file.read_bytes()).hexdigest()
    key = ["lengths", split, content_key(data, fingerprint, format_version), digest, wrapping, turns, limit]
    return Measured(*found_once(key, Corpus(data, root, split, format_version), remember, find))
