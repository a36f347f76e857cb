"""Count a spec's examples and their lengths in tokens, before the queue.

A dry run always runs the tokenizer. A submission does so only if the lengths in bytes leave a doubt.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.survey import Summary
from batchyard.models.checks import model_shape
from batchyard.models.token_counts import Counts, count_tokens
from batchyard.spec.data import PromptSpec
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec

# More than a chat template adds to an example, with a system turn of its own.
_TEMPLATE_TOKENS = 500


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
        self._wrapping = max(_wrapping_bytes(mixture.prompt_of(name, spec.prompt)) for name in mixture.parts)
        self._wrapping += _TEMPLATE_TOKENS * mixture.uses_chat_template(spec.prompt)
        # How many sequences make an example. The limit is for each, and the lengths given here are of all together.
        self.sequences = 2 if spec.data.preferences else 1

    @property
    def at_most(self) -> int:
        """An upper bound on the longest example's tokens, from its bytes: no token is shorter than a byte."""
        if self.is_blocks or not self._summary:
            return self._spec.data.block_length * self.sequences
        return max(self._block, min(self._bytes, (self._limit or self._bytes) * self.sequences))

    @property
    def longest(self) -> int:
        if self.is_blocks or not self._summary:
            return self.at_most
        # Few tokenizers make as much as a token of every two bytes.
        return max(self._block, self.counts.longest if self.counts else min(self._bytes // 2, self.at_most), 1)

    @property
    def counts(self) -> Counts | None:
        """The data's token counts, or None if the tokenizer cannot be run here."""
        return self._counted if isinstance(self._counted, Counts) else None

    @property
    def _block(self) -> int:
        return self._spec.data.block_length * self.has_blocks

    def check(self) -> Iterator[Problem]:
        """Count the examples that are too long: training leaves them out, and an evaluation cannot score them."""
        if self.is_blocks or not (self._summary and self._limit) or self._bytes <= self._limit:
            return
        if not (counts := self.counts) or not counts.too_long:
            return
        total, is_own = self._summary.examples + self._summary.held_out, self._split and self._spec.data.max_length
        limit = f"data.max_length={self._limit}" if is_own else f"the model's {self._limit:,} positions"
        about, count = "" if counts.is_exact else "about ", min(counts.too_long, total)
        which = f"all {total:,}" if count == total and counts.is_exact else f"{about}{count:,} of the {total:,}"
        reason = f"{which} examples are longer than {limit}"
        fix = "Raise it, or leave it unset." if is_own else "Split them, or use a model with more positions."
        if not self._split:
            yield Problem("data", None, reason, fix, "positions")
        elif not counts.examples:
            yield Problem("data", None, f"{reason}, which leaves none to train on", fix, "length")
        else:
            yield Problem("data", None, f"{reason}, and are left out", fix, "length", "warning")

    def describe(self) -> Iterator[Problem]:
        """In a dry run, yield a note of an epoch's examples and tokens, and of what is left out."""
        if not (self._spec.dry_run and self._summary and self._summary.parts):
            return
        if isinstance(self._counted, str) and self._spec.format_version > 1:
            yield Problem("model.name", self._spec.model.name, self._counted, check="chat-template")
        counts, dropped = self.counts, Counter(dict(self._summary.dropped))
        if counts:
            reason = f"{counts.examples:,} examples of {counts.tokens:,} tokens, and {counts.held_out:,} held out"
            dropped.update(counts.dropped)
        else:
            reason = f"{self._summary.examples:,} examples, and {self._summary.held_out:,} held out"
            reason += "; their tokens are not counted, as the tokenizer is not on this machine"
        if self._summary.estimated or (counts and not counts.is_exact):
            reason = f"Estimated from a sample: {reason}"
        left_out = " ".join(f"Left out: {count:,} {why}." for why, count in dropped.items() if count)
        yield Problem("", None, reason, left_out, level="note")

    @property
    def _bytes(self) -> int:
        assert self._summary
        return self._summary.longest_bytes + (self._wrapping + 2) * self.sequences

    @functools.cached_property
    def _counted(self) -> Counts | str | None:
        if not (self._summary and self._summary.parts):
            return None
        # A test set's examples are limited by the positions alone.
        data = self._spec.data if self._split else self._spec.data.model_copy(update={"max_length": None})
        return count_tokens(self._spec, data, self._summary, self._limit)


def _wrapping_bytes(prompt: PromptSpec) -> int:
    """Estimate the bytes of the text that a prompt puts around an example."""
    template = max((*(prompt.templates or [""]), *(prompt.backward_templates or ())), key=len)
    template = re.sub(r"\{input}|\{output}", "", template)
    shots = (" ".join([template, *pair]) for pair in prompt.shot_pairs or ())
    return len(" ".join([prompt.system or "", template, *shots]).encode())
