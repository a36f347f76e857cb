"""Generate translations and replies with a causal language model."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import transformers

from batchyard.data_tools.examples import Example
from batchyard.data_tools.rendering import special_tokens
from batchyard.data_tools.tokenizing import Encoder
from batchyard.models.attention import why_unsuited
from batchyard.models.decoding import decode_greedily
from batchyard.models.shape import positions_in
from batchyard.spec.model import GenerationSpec

# With only these `generation` keys changed, decoding is greedy and can use our own decoder in place of `generate`.
_PLAIN_SETTINGS = {"batch_size", "seed", "max_new_tokens"}
_REPETITION_PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
}
_LEARNED_POSITIONS = re.compile(r"\b(wpe|embed_positions|position_embeddings)\b")
_Item = TypeVar("_Item")
_Rows = Iterator[tuple[int, list[list[int]]]]
Prompts = Mapping[int, list[int]]


class Translation(NamedTuple):
    text: str
    # True if generation reached its token limit before the translation ended.
    cut_short: bool


Outputs = Iterator[tuple[int, list[Translation]]]


def in_batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    waiting = iter(items)
    while batch := list(itertools.islice(waiting, size)):
        yield batch


def new_token_limit(generation: GenerationSpec, source: int, reference: int, *, is_reply: bool) -> int:
    """Return the most tokens to generate for an example whose source and reference have these numbers of tokens.

    It is `generation.max_new_tokens` if that is set, and otherwise so generous that only a runaway output reaches it.
    """
    # Some languages need many times the source's tokens, which the reference shows. A reply can be of any length.
    generous = max(3 * source, 2 * reference) + (256 if is_reply else 32)
    return generation.max_new_tokens or generous + (generation.min_new_tokens or 0)


def _lines_of(example: Example) -> int:
    """Return how many lines a translation may have: the non-blank lines of its source, or of its reference if more."""
    return max(1, *(len(re.findall(r"\S.*", side)) for side in (example.source, example.target)))


class Translator:
    """Translates the examples of one data source with a causal language model.

    A translation ends at a special token, or at the line break after its last line, since a base model would write on.
    """

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        generation: GenerationSpec,
        *,
        origin: str = "",
        graphs: bool = False,
        past_positions: bool = False,
    ) -> None:
        """Prepare to translate the data source that is named `origin`.

        `graphs` allows CUDA graphs. `past_positions` lets outputs run past the model's context length, unless its
        position embeddings are learned.
        """
        self._graphs, self._encoder = graphs, encoder
        self._model, self._tokenizer, self._generation = model, encoder.tokenizer, generation
        self._closings = (renderer := encoder.renderers[origin]).closings()
        is_bound = not past_positions or any(_LEARNED_POSITIONS.search(name) for name, _ in model.named_modules())
        self._positions = positions_in(model.config.to_dict()) if is_bound else None
        own_ends = model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None}
        self._ends, self._is_reply = ends | special_tokens(self._tokenizer).keys(), renderer.task != "translation"
        pieces = self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])
        self._line_breaks = [token for token, piece in enumerate(pieces) if "\n" in piece and not self._is_reply]
        self.is_plain = generation.model_dump(exclude_defaults=True).keys() <= _PLAIN_SETTINGS

    def translate(self, examples: Mapping[int, Example]) -> Iterator[tuple[int, Translation]]:
        """Yield each example's index and first translation as it finishes."""
        return ((index, found[0]) for index, found in self.outputs(examples))

    def outputs(self, examples: Mapping[int, Example]) -> Outputs:
        """Yield each example's index and translations as they finish.

        Batches follow the order of `examples`, and sampled outputs depend on the batches.
        """
        size = max(1, len(examples)) if self.is_plain else self._generation.batch_size
        for batch in in_batches(examples, size):
            yield from self._outputs({index: examples[index] for index in batch})

    def _outputs(self, examples: Mapping[int, Example]) -> Outputs:
        prompts = dict(zip(examples, self._encoder.prompt_ids(list(examples.values())), strict=True))
        lengths = self._encoder.side_lengths(list(examples.values()))
        limits = {index: self._limit(prompts[index], *sides) for index, sides in zip(examples, lengths, strict=True)}
        wanted = self._generation.num_return_sequences
        yield from ((index, [Translation("", True)] * wanted) for index, limit in limits.items() if limit < 1)
        lines = {index: _lines_of(example) for index, example in examples.items() if limits[index] > 0}
        # No single token ends a translation of several lines, so those are generated further and cut afterwards.
        for is_one_line, stops in ((True, self._ends.union(self._line_breaks)), (False, self._ends)):
            if part := {index: prompts[index] for index, count in lines.items() if (count == 1) == is_one_line}:
                for index, rows in self._decode(part, limits, stops):
                    yield index, [self._read(tokens, lines[index], stops) for tokens in rows]

    def _decode(self, prompts: Prompts, limits: Mapping[int, int], stops: set[int]) -> _Rows:
        """Yield each prompt's index and generated tokens, from our greedy decoder if it applies, or else `generate`."""
        if not self.is_plain or why_unsuited(self._model):
            return self._generate(prompts, limits, stops)
        decoded = decode_greedily(
            self._model,
            prompts,
            slots=self._generation.batch_size,
            max_new_tokens=limits,
            ends=stops,
            never_first=self._line_breaks,
            graphs=self._graphs,
        )
        return ((index, [tokens]) for index, tokens in decoded)

    def _read(self, tokens: list[int], lines: int, stops: set[int]) -> Translation:
        """Turn generated tokens into a translation of at most `lines` lines, without the template's closing text."""
        kept = list(itertools.takewhile(lambda token: token not in self._ends, tokens))
        text = self._tokenizer.decode(kept, skip_special_tokens=True)
        # A first line counts even if it is blank, since decoding stops at its end.
        whole_lines = None if self._is_reply else re.match(rf".*\n(?:\s*\S.*\n){{{lines - 1}}}", text)
        text = (whole_lines[0] if whole_lines else text).strip()
        for closing in self._closings:
            text = text.removesuffix(closing).rstrip()
        return Translation(text, cut_short=stops.isdisjoint(tokens) and not whole_lines)

    def _limit(self, prompt: list[int], source: int, reference: int) -> int:
        wanted = new_token_limit(self._generation, source, reference, is_reply=self._is_reply)
        return int(min(wanted, (self._positions or math.inf) - len(prompt)))

    def _generate(self, prompts: Prompts, limits: Mapping[int, int], stops: set[int]) -> _Rows:
        """Yield each prompt's index and generated tokens, from Transformers' `generate` on padded batches."""
        for batch in in_batches(prompts, self._generation.batch_size):
            # A finished row is padded until the whole batch ends. If that could pass the context length, take the
            # prompts one at a time.
            reach = max(len(prompts[index]) for index in batch) + max(limits[index] for index in batch)
            for part in [batch] if reach <= (self._positions or reach) else [[index] for index in batch]:
                own, seed = [limits[index] for index in part], self._generation.seed + part[0]
                rows = self._generate_batch([prompts[index] for index in part], own, stops, seed)
                for index, theirs in zip(part, in_batches(rows, len(rows) // len(part)), strict=True):
                    yield index, [row[: limits[index]] for row in theirs]

    def _generate_batch(
        self, prompts: list[list[int]], limits: list[int], stops: set[int], seed: int
    ) -> list[list[int]]:
        pad, device, width = self._tokenizer.eos_token_id, self._model.device, max(map(len, prompts))
        input_ids = torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
        stop_ids, ends = torch.tensor(sorted(stops), device=device), width + torch.tensor(limits, device=device)

        def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            # With beams or several samples, each prompt has several rows.
            return torch.isin(ids[:, -1], stop_ids) | (ends <= ids.shape[1]).repeat_interleave(len(ids) // len(ends))

        # Restore the random state afterwards, or training would draw the same dropout after every validation.
        forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with forked, self._generation_config(max(limits)) as config:
            torch.manual_seed(seed)
            # `generate` would turn `synced_gpus` on under ZeRO-3, but the caller already keeps the ranks in step.
            output = self._model.generate(
                input_ids=input_ids,
                attention_mask=mask,
                generation_config=config,
                logits_processor=self._repetition_processors(width),
                stopping_criteria=[has_ended],
                synced_gpus=False,
            )
        return output[:, width:].tolist()

    def _repetition_processors(self, prompt_width: int) -> list[Any]:
        """Return logits processors that penalize repetition within the output only.

        Those of `generate` also see the prompt, and so would forbid copying a name from the source.
        """
        rules = [
            rule(value) for name, rule in _REPETITION_PROCESSORS.items() if (value := getattr(self._generation, name))
        ]
        processors = transformers.LogitsProcessorList(rules)
        return [lambda input_ids, scores: processors(input_ids[:, prompt_width:], scores)] if rules else []

    @contextlib.contextmanager
    def _generation_config(self, max_new_tokens: int) -> Iterator[Any]:
        """Yield a generation config made from the spec, and put it in place of the model's own meanwhile.

        Otherwise `generate` would take every unset value from the model's config, such as a chat model's sampling.
        """
        config = transformers.GenerationConfig(
            **self._generation.model_dump(exclude={*_PLAIN_SETTINGS, *_REPETITION_PROCESSORS}, exclude_none=True),
            max_new_tokens=max_new_tokens,
            # Beam search slows down with each further EOS token, so the other stop tokens are a stopping criterion.
            eos_token_id=self._tokenizer.eos_token_id,
            begin_suppress_tokens=self._line_breaks or None,
            pad_token_id=self._tokenizer.eos_token_id,
            use_cache=True,
        )
        model = getattr(self._model, "get_base_model", lambda: self._model)()
        before, model.generation_config = model.generation_config, config
        try:
            yield config
        finally:
            model.generation_config = before
