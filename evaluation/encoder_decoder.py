"""Generate translations with an encoder-decoder model, such as OPUS-MT, NLLB or T5."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from batchyard.data_tools.examples import Example
from batchyard.evaluation.translator import Outputs, Translation, in_batches, new_token_limit
from batchyard.models.language_tags import Tagging
from batchyard.spec.model import GenerationSpec

# The model's own generation settings that are kept, since they describe its vocabulary. The spec sets the rest.
_TOKEN_SETTINGS = (
    "decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id", "bad_words_ids",
    "suppress_tokens", "renormalize_logits",
)  # fmt: skip


def source_ids(tokenizer: Any, tagging: Tagging, examples: Sequence[Example]) -> list[list[int]]:
    """Tokenize each example's source, with the language tag or task prefix that the model expects."""
    if tagging.src_lang:
        tokenizer.src_lang = tagging.src_lang
    texts = [tagging.prefix + example.source for example in examples]
    # A literal `</s>` in a sentence must stay text. The prefix may be a real special token, so special tokens are split
    # only in the sentences that contain one.
    special = {*tokenizer.all_special_tokens}
    return [
        tokenizer(text, split_special_tokens=any(map(example.source.__contains__, special)), verbose=False).input_ids
        for text, example in zip(texts, examples, strict=True)
    ]


class EncoderDecoderTranslator:
    """Translates the examples of one language direction with an encoder-decoder model."""

    def __init__(
        self, model: Any, tokenizer: Any, generation: GenerationSpec, tagging: Tagging, *, is_reply: bool
    ) -> None:
        self._model, self._tokenizer, self._generation, self._tagging = model, tokenizer, generation, tagging
        self._is_reply = is_reply
        # T5 has relative positions, and so no maximum length.
        self._positions = getattr(model.config, "max_position_embeddings", None) or float("inf")
        settings = {name: getattr(model.generation_config, name) for name in _TOKEN_SETTINGS}
        if tagging.first_token:
            settings["forced_bos_token_id"] = tokenizer.convert_tokens_to_ids(tagging.first_token)
        # How many tokens come before the translation: the decoder's start token, and any forced language tag.
        self._prefix_length = 1 + (settings["forced_bos_token_id"] is not None)
        search = generation.model_dump(exclude={"batch_size", "seed", "max_new_tokens"}, exclude_none=True)
        plain = getattr(model, "get_base_model", lambda: model)()
        # Replace the model's own config, or `generate` would take from it every setting that the spec leaves out.
        plain.generation_config = transformers.GenerationConfig(**settings, **search, use_cache=True)

    def outputs(self, examples: Mapping[int, Example]) -> Outputs:
        """Yield each example's index and translations. A source that is too long for the model gets empty ones."""
        for batch in in_batches(examples, self._generation.batch_size):
            sources = source_ids(self._tokenizer, self._tagging, [examples[index] for index in batch])
            fitting = {index: ids for index, ids in zip(batch, sources, strict=True) if len(ids) <= self._positions}
            nothing = [Translation("", True)] * self._generation.num_return_sequences
            yield from ((index, nothing) for index in batch if index not in fitting)
            if fitting:
                limits = [self._limit(ids, examples[index].target) for index, ids in fitting.items()]
                rows = self._generate(list(fitting.values()), limits, self._generation.seed + batch[0])
                for index, limit, own in zip(fitting, limits, in_batches(rows, len(nothing)), strict=True):
                    yield index, [self._read(row[:limit]) for row in own]

    def _limit(self, source: list[int], reference: str) -> int:
        """Return the most new tokens to generate for this source."""
        length = len(self._tokenizer(reference, verbose=False).input_ids)
        wanted = new_token_limit(self._generation, len(source), length, is_reply=self._is_reply)
        return int(min(wanted, self._positions - self._prefix_length))

    def _generate(self, sources: list[list[int]], limits: list[int], seed: int) -> list[list[int]]:
        """Return the generated tokens, without the decoder's prefix: `num_return_sequences` rows for each source."""
        device = self._model.device
        inputs = self._tokenizer.pad({"input_ids": sources}, return_tensors="pt", verbose=False).to(device)
        ends = self._prefix_length + torch.tensor(limits, device=device)

        def is_at_limit(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return (ends <= ids.shape[1]).repeat_interleave(len(ids) // len(ends))

        torch.manual_seed(seed)
        most = self._prefix_length - 1 + max(limits)
        output = self._model.generate(**inputs, max_new_tokens=most, stopping_criteria=[is_at_limit])
        return output[:, self._prefix_length :].tolist()

    def _read(self, tokens: list[int]) -> Translation:
        text = self._tokenizer.decode(tokens, skip_special_tokens=True).strip()
        return Translation(text, cut_short=self._tokenizer.eos_token_id not in tokens)
