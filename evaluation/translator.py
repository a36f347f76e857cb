"""Generate translations from prompt ids."""

import itertools
from typing import Any

import torch
import transformers

from batchyard.models.shape import LEARNED_POSITIONS
from batchyard.spec.errors import RunError
from batchyard.spec.model import GenerationSpec


class Translator:
    """A translation is one line: it ends at the end token or at a line break, which is where a base model ends it."""

    def __init__(self, model: Any, tokenizer: Any, generation: GenerationSpec) -> None:
        self._model, self._tokenizer, self._generation = model, tokenizer, generation
        tables = (module for name, module in model.named_modules() if LEARNED_POSITIONS.search(name))
        self._learned_positions = model.config.max_position_embeddings if any(tables) else None
        own_ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None}
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        line_breaks = {token for token, piece in enumerate(pieces) if "\n" in piece}
        self._config = transformers.GenerationConfig(
            **generation.model_dump(exclude={"batch_size", "seed"}, exclude_none=True),
            eos_token_id=sorted(self._ends | line_breaks),
            begin_suppress_tokens=sorted(line_breaks),
            pad_token_id=tokenizer.eos_token_id,
            use_cache=True,
        )
        # The model's own settings, such as a chat model's sampling, would fill in what the spec leaves out.
        getattr(model, "get_base_model", lambda: model)().generation_config = self._config

    def translate(self, prompts: list[list[int]], batch_number: int) -> list[str]:
        width, positions = max(map(len, prompts)), self._learned_positions
        if positions and width + self._generation.max_new_tokens > positions:
            raise RunError(
                f"a prompt of {width} tokens and generation.max_new_tokens={self._generation.max_new_tokens} "
                f"exceed the model's {positions} positions. Lower it, or shorten the sentence."
            )
        pad = self._tokenizer.eos_token_id
        input_ids = torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=self._model.device)
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=self._model.device)
        torch.manual_seed(self._generation.seed + batch_number)
        with torch.inference_mode():
            output = self._model.generate(input_ids=input_ids, attention_mask=mask, generation_config=self._config)
        kept = [
            list(itertools.takewhile(lambda token: token not in self._ends, row)) for row in output[:, width:].tolist()
        ]
        return [
            text.partition("\n")[0].strip() for text in self._tokenizer.batch_decode(kept, skip_special_tokens=True)
        ]
