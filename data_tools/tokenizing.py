"""Turn examples into token ids, and mark the tokens that count in the loss."""

import abc
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchyard.data_tools import long_texts
from batchyard.data_tools.chat import CUT, MARK, REPLY_BEGINS, REPLY_ENDS
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.rendering import Renderer, special_tokens
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.spec import FORMAT_VERSION

_CHUNK_EXAMPLES, _CHUNK_BYTES = 2048, 2_000_000
_MARKS = re.compile(f"({MARK}.)")


class Tokenized(NamedTuple):
    ids: np.ndarray
    # The loss mask, never true for the first token. It is by position, so an end token that is also the pad counts.
    learned: np.ndarray

    def sides(self) -> tuple["Tokenized", "Tokenized"]:
        """Split a preference pair, which is stored as the prompt, the chosen reply, the prompt and the rejected one."""
        end = int((self.learned[:-1] & ~self.learned[1:]).argmax()) + 1
        return Tokenized(self.ids[:end], self.learned[:end]), Tokenized(self.ids[end:], self.learned[end:])


class TokenizedDataset(Sequence[Tokenized]):
    @abc.abstractmethod
    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """Return these examples' lengths without reading them."""


class Encoder:
    """Tokenizes examples. None is ever truncated: `dropped` counts those that are left out, by reason."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: PromptSpec,
        data: DataSpec,
        positions: int | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        """Prepare each source's prompt. `positions` limits an example's length where `data.max_length` is unset."""
        self.tokenizer, self.dropped, mixture = tokenizer, Counter[str](), Mixture(data)
        origins = {*mixture.parts, *([""] if data.validation_inputs else [])}
        self.renderers = {
            name: Renderer(tokenizer, mixture.prompt_of(name, prompt), mixture.data_of(name), format_version)
            for name in origins
        }
        self._data, self._limit = data, data.max_length or positions
        self._closing = re.compile(rf"\s*(?:{next(iter(self.renderers.values())).special.pattern})")
        self._special = special_tokens(tokenizer).keys() | {tokenizer.eos_token_id}
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []
        # The running text that has not filled a block yet, by whether it is held out and by its source.
        self._rests: dict[tuple[bool, str], list[int]] = {}
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        if backend := self._backend:
            # A tokenizer.json keeps the settings of its last use, which would cut or pad every text.
            backend.no_truncation()
            backend.no_padding()

    @property
    def state(self) -> Any:
        """The state that is carried from one chunk to the next, as JSON."""
        return {"dropped": dict(self.dropped), "rests": [[*key, rest] for key, rest in self._rests.items()]}

    @state.setter
    def state(self, state: Any) -> None:
        self.dropped = Counter(state["dropped"])
        self._rests = {(held_out, origin): rest for held_out, origin, rest in state["rests"]}

    @property
    def too_long(self) -> str:
        """The reason under which `dropped` counts the examples that are over the limit."""
        if self._data.max_length:
            return f"longer than data.max_length={self._limit}"
        return f"longer than the model's {self._limit} positions"

    def without_shots(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Leave out the pairs that the prompt shows as few-shot examples, since the model could copy them."""
        for example in examples:
            pair = (example.target, example.source) if example.backward else (example.source, example.target)
            if pair in self.renderers[example.origin].shots:
                self.dropped["shown in the prompt as a few-shot example"] += 1
            else:
                yield example

    def prompt_ids(self, examples: Sequence[Example]) -> list[list[int]]:
        return [self._opened(ids) for ids in self._ids([self._render(example)[0] for example in examples])]

    def side_lengths(self, examples: Sequence[Example]) -> list[tuple[int, int]]:
        """Count the tokens of each example's source and target."""
        ids = self._ids([side for example in examples for side in (example.source, example.target)])
        return [(len(source), len(target)) for source, target in zip(ids[::2], ids[1::2], strict=True)]

    def encode(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Tokenized]]:
        """Yield each example with its tokens. Running text comes in blocks, each with an example of its source."""
        for chunk in in_chunks(examples):
            yield from self.encode_chunk(chunk)
        yield from self.last_blocks()

    def encode_chunk(self, chunk: Sequence[Example]) -> Iterator[tuple[Example, Tokenized]]:
        for origin, group in itertools.groupby(chunk, lambda example: example.origin):
            if self.renderers[origin].task == "text":
                yield from self._blocks(list(group))
            elif examples := list(self.without_shots(group)):
                encode = self._preferences if examples[0].rejected else self._within_limit
                for example, tokens in zip(examples, encode(examples), strict=True):
                    if tokens:
                        yield example, tokens
                    else:
                        self.dropped[self.too_long] += 1

    def last_blocks(self) -> Iterator[tuple[Example, Tokenized]]:
        rests, self._rests = self._rests, {}
        for (held_out, origin), rest in rests.items():
            yield from self._block(Example("", "", held_out=held_out, origin=origin), rest)

    def _render(self, example: Example) -> tuple[str, str]:
        return self.renderers[example.origin].render(example)

    def _within_limit(self, examples: Sequence[Example]) -> Iterator[Tokenized | None]:
        return (one if one and len(one.ids) <= (self._limit or len(one.ids)) else None for one in self._pairs(examples))

    def _preferences(self, examples: Sequence[Example]) -> Iterator[Tokenized | None]:
        """Encode each preference pair as one example, so that it stays on one rank. The limit is for each side."""
        others = [one.rejected._replace(origin=one.origin) for one in examples if one.rejected]
        for chosen, rejected in zip(self._within_limit(examples), self._within_limit(others), strict=True):
            yield chosen and rejected and Tokenized(*map(np.concatenate, zip(chosen, rejected, strict=True)))

    def _pairs(self, examples: Sequence[Example]) -> Iterator[Tokenized | None]:
        """Encode prompts with their completions. One that is far too long gives None, and is not tokenized whole."""
        texts = [self._render(example) for example in examples]
        too_long = [self._is_far_too_long(prompt + completion) for prompt, completion in texts]
        encoded = self._encode_pairs([text for text, is_out in zip(texts, too_long, strict=True) if not is_out])
        return (None if is_out else next(encoded) for is_out in too_long)

    def _is_far_too_long(self, text: str) -> bool:
        if not (self._backend and self._limit) or len(text) <= self._limit:
            return False
        # Twice the limit, so that the few tokens by which this count differs from the real one decide nothing.
        return long_texts.has_more_tokens(self._backend, _MARKS.sub("", text), 2 * self._limit)

    def _encode_pairs(self, texts: Sequence[tuple[str, str]]) -> Iterator[Tokenized]:
        prompts, wholes = self._ids([prompt for prompt, _ in texts]), self._ids(list(map("".join, texts)))
        for (prompt, completion), opening, whole in zip(texts, prompts, wholes, strict=True):
            # Where a token spans the boundary, training must still see the prompt's ids as generation does.
            keeps_prompt = whole[: len(opening)] == opening
            target = whole[len(opening) :] if keeps_prompt else self._encode_marked(CUT + completion)[0]
            if not target or target[-1] not in self._special:
                target.append(self.tokenizer.eos_token_id)
            opened = self._opened(opening)
            learned = np.arange(len(opened) + len(target)) >= len(opened)
            if REPLY_BEGINS in prompt:
                learned[len(opened) - len(opening) : len(opened)] = self._encode_marked(prompt)[1]
                learned[0] = False
            yield Tokenized(np.array(opened + target, np.int32), learned)

    def _blocks(self, chunk: Sequence[Example]) -> Iterator[tuple[Example, Tokenized]]:
        """Join documents by end tokens and cut them into blocks, which overlap by a token so that each is predicted."""
        eos, size = self.tokenizer.eos_token_id, max(2, self._data.block_length - len(self._bos))
        for example, ids in self._documents(chunk):
            key = (example.held_out, example.origin)
            stream = self._rests.get(key, [] if self._bos else [eos]) + ids
            start = 0
            while len(stream) - start >= size:
                yield from self._block(example, stream[start : start + size])
                start += size - 1
            self._rests[key] = stream[start:]

    def _documents(self, chunk: Sequence[Example]) -> Iterator[tuple[Example, list[int]]]:
        """Yield each document's ids from its BOS to its end token, and a very long one's in several pieces."""
        eos = self.tokenizer.eos_token_id
        texts = [example.target for example in chunk]
        are_long = [bool(self._backend) and len(text) > long_texts.LONG and MARK not in text for text in texts]
        short = self._ids(["" if is_long else text for text, is_long in zip(texts, are_long, strict=True)])
        for example, is_long, ids in zip(chunk, are_long, short, strict=True):
            pieces = filter(None, long_texts.ids_in_pieces(self._backend, example.target)) if is_long else iter([ids])
            last = self._opened(next(pieces, []) or [eos])
            for piece in pieces:
                yield example, last
                last = piece
            yield example, last if last[-1] == eos else [*last, eos]

    def _block(self, example: Example, piece: list[int]) -> Iterator[tuple[Example, Tokenized]]:
        # Some models, such as Gemma, do far worse on a block that does not open with their BOS.
        ids = np.array(self._opened(piece), np.int32)
        learned = np.arange(len(ids)) > len(ids) - len(piece)
        if self._bos and self._bos[0] != self.tokenizer.eos_token_id:
            learned &= ids != self._bos[0]
        if learned.any():
            yield example, Tokenized(ids, learned)

    def _opened(self, ids: list[int]) -> list[int]:
        """Return the ids with one leading BOS if the model expects one, and never two."""
        return (ids if ids[:1] == self._bos else self._bos + ids) or [self.tokenizer.eos_token_id]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if backend := self._backend:
            # Twice as fast as the tokenizer's own call, which also works out offsets and masks.
            found = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            found = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._encode_marked(text)[0] if MARK in text else ids for text, ids in zip(texts, found, strict=True)]

    def _encode_marked(self, text: str) -> tuple[list[int], list[bool]]:
        """Return a marked text's ids, and which of them belong to a reply or are the special token that ends one."""
        ids: list[int] = []
        learned: list[bool] = []
        in_reply = ended = False
        for number, piece in enumerate(text.split(CUT)):
            plain, covered = "", list[bool]()
            for part in _MARKS.split(piece):
                if part in (REPLY_BEGINS, REPLY_ENDS):
                    in_reply, ended = part == REPLY_BEGINS, part == REPLY_ENDS
                    continue
                closing = self._closing.match(part) if ended else None
                plain += part
                covered += [in_reply or index < (closing.end() if closing else 0) for index in range(len(part))]
                ended = False
            for token, (start, end) in self._with_offsets(plain, continues=number > 0):
                ids.append(token)
                learned.append(any(covered[start:end]))
        return ids, learned

    def _with_offsets(self, text: str, *, continues: bool) -> list[tuple[int, tuple[int, int]]]:
        """Return a text's ids, each with its span of characters.

        SentencePiece adds a space at a text's start, so a text that `continues` another is put after a line break.
        """
        encoding = self.tokenizer("\n" * continues + text, add_special_tokens=False, return_offsets_mapping=True)
        found = list(zip(encoding["input_ids"], encoding["offset_mapping"], strict=True))
        if not continues:
            return found
        if any(start < 1 < end for _, (start, end) in found):
            return self._with_offsets(text, continues=False)
        return [(token, (start - 1, end - 1)) for token, (start, end) in found if start >= 1]


def in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, size = list[Example](), 0
    for example in examples:
        chunk.append(example)
        size += example.size
        if len(chunk) == _CHUNK_EXAMPLES or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
