"""Generate translations from prompt ids."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from batchyard.data_tools.rendering import special_tokens
from batchyard.data_tools.tokenizing import Encoder
from batchyard.models.attention import why_unsuited
from batchyard.models.decoding import decode_greedily
from batchyard.models.shape import LEARNED_POSITIONS
from batchyard.spec.errors import RunError
from batchyard.spec.model import GenerationSpec

_PLAIN_SETTINGS = {"batch_size", "seed", "max_new_tokens"}


class Translation(NamedTuple):
    text: str
    # It reached `generation.max_new_tokens` without ending.
    cut_short: bool


class Translator:
    """A translation ends at a special token, or at a line break, which is where a base model ends it."""

    def __init__(self, model: Any, encoder: Encoder, generation: GenerationSpec, *, graphs: bool = False) -> None:
        self._graphs = graphs
        self._model, self._tokenizer, self._generation = model, encoder.tokenizer, generation
        self._closings = encoder.renderer.closings()
        tables = (module for name, module in model.named_modules() if LEARNED_POSITIONS.search(name))
        self._learned_positions = model.config.max_position_embeddings if any(tables) else None
        own_ends = model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None}
        self._ends, self._one_line = ends | special_tokens(self._tokenizer).keys(), encoder.task == "translation"
        pieces = self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])
        self._line_breaks = [token for token, piece in enumerate(pieces) if self._one_line and "\n" in piece]
        self._stops = self._ends.union(self._line_breaks)
        self.is_plain = generation.model_dump(exclude_defaults=True).keys() <= _PLAIN_SETTINGS

    def translate(self, prompts: Mapping[int, list[int]]) -> Iterator[tuple[int, Translation]]:
        """Each with its index, as it is done. Sampling depends on the batches, which follow the prompts' order."""
        if not prompts:
            return
        most, longest = self._generation.max_new_tokens, max(map(len, prompts.values()))
        if self._learned_positions and longest + most > self._learned_positions:
            raise RunError(
                f"a prompt of {longest} tokens and generation.max_new_tokens={most} "
                f"exceed the model's {self._learned_positions} positions. Lower it, or shorten the sentence."
            )
        if self.is_plain and not why_unsuited(self._model):
            results = decode_greedily(
                self._model,
                prompts,
                slots=self._generation.batch_size,
                max_new_tokens=most,
                ends=self._stops,
                never_first=self._line_breaks,
                graphs=self._graphs,
            )
        else:
            results = self._generate(prompts)
        for index, tokens in results:
            kept = list(itertools.takewhile(lambda token: token not in self._ends, tokens))
            text = self._tokenizer.decode(kept, skip_special_tokens=True)
            text = (text.partition("\n")[0] if self._one_line else text).strip()
            for closing in self._closings:
                text = text.removesuffix(closing).rstrip()
            yield index, Translation(text, self._stops.isdisjoint(tokens))

    def _generate(self, prompts: Mapping[int, list[int]]) -> Iterator[tuple[int, list[int]]]:
        pad, device, waiting = self._tokenizer.eos_token_id, self._model.device, iter(prompts)
        stops = torch.tensor(sorted(self._stops), device=device)
        while batch := list(itertools.islice(waiting, self._generation.batch_size)):
            width = max(len(prompts[index]) for index in batch)
            gaps = [(width - len(prompts[index]), prompts[index]) for index in batch]
            input_ids = torch.tensor([[pad] * gap + ids for gap, ids in gaps], device=device)
            mask = torch.tensor([[0] * gap + [1] * len(ids) for gap, ids in gaps], device=device)
            # Forked, or training would draw the same dropout after every validation.
            with torch.random.fork_rng([device] if device.type == "cuda" else []), self._own_settings() as config:
                torch.manual_seed(self._generation.seed + batch[0])
                # `synced_gpus` would be turned on under ZeRO-3, whose ranks the caller keeps in step.
                output = self._model.generate(
                    input_ids=input_ids,
                    attention_mask=mask,
                    generation_config=config,
                    stopping_criteria=[lambda ids, *_, **__: torch.isin(ids[:, -1], stops)],
                    synced_gpus=False,
                )
            yield from zip(batch, output[:, width:].tolist(), strict=True)

    @contextlib.contextmanager
    def _own_settings(self) -> Iterator[Any]:
        """The model's settings, such as a chat model's sampling, would fill in what the spec leaves out."""
        config = transformers.GenerationConfig(
            **self._generation.model_dump(exclude={"batch_size", "seed"}, exclude_none=True),
            # Beam search's work grows with the number of these, so the other stops are a criterion.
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
