"""Turn examples into token ids, with the part that is learned marked."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchyard.data_tools.prompts import render
from batchyard.data_tools.readers import Example
from batchyard.spec.data import DataSpec, PromptSpec

_CHUNK = 4096


class Tokenized(NamedTuple):
    ids: np.ndarray
    # The loss covers the tokens from here on. It is by position, so an end token that is also the pad token counts.
    learned_from: int

    @property
    def learned(self) -> int:
        return len(self.ids) - self.learned_from


def _encode(tokenizer: Any, texts: Sequence[str]) -> Iterator[list[int]]:
    """With a BOS if the model expects one, and never two."""
    bos = tokenizer.bos_token_id
    opening = [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []
    for start in range(0, len(texts), _CHUNK):
        for ids in tokenizer(list(texts[start : start + _CHUNK]), add_special_tokens=False, verbose=False)["input_ids"]:
            yield ids if ids[:1] == opening else opening + ids


def prompt_ids(examples: Sequence[Example], tokenizer: Any, prompt: PromptSpec, data: DataSpec) -> Iterator[list[int]]:
    return _encode(tokenizer, [render(example, prompt, data)[0] for example in examples])


def tokenize(examples: Sequence[Example], tokenizer: Any, prompt: PromptSpec, data: DataSpec) -> list[Tokenized]:
    """Pairs are never cut, so some may be longer than `data.max_length`."""
    if data.task == "text":
        return _tokenize_text(examples, tokenizer, data.max_length)
    texts = [render(example, prompt, data) for example in examples]
    prompts, wholes = _encode(tokenizer, [text[0] for text in texts]), _encode(tokenizer, list(map("".join, texts)))
    result = []
    for (_, completion), opening, ids in zip(texts, prompts, wholes, strict=True):
        if ids[: len(opening)] != opening:
            # A token spans the boundary, and training must see the prompt's ids as generation does.
            ids = opening + tokenizer(completion, add_special_tokens=False)["input_ids"]
        ending = [] if ids[-1] == tokenizer.eos_token_id else [tokenizer.eos_token_id]
        result.append(Tokenized(np.array(ids + ending, np.int32), len(opening)))
    return result


def _tokenize_text(examples: Sequence[Example], tokenizer: Any, length: int) -> list[Tokenized]:
    """Documents joined by end tokens and cut into blocks. Each block repeats one token, so that none goes unlearned."""
    documents = ([*ids, tokenizer.eos_token_id] for ids in _encode(tokenizer, [example.target for example in examples]))
    stream = np.fromiter(itertools.chain.from_iterable(documents), np.int32)
    return [Tokenized(stream[start : start + length], 1) for start in range(0, len(stream) - 1, length - 1)]
