"""One interface for translating with a causal or an encoder-decoder model."""

import functools
import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.tokenizing import Encoder, in_chunks
from batchyard.evaluation.encoder_decoder import EncoderDecoderTranslator, source_ids
from batchyard.evaluation.translator import Outputs, Translation, Translator
from batchyard.hpc_tech import devices
from batchyard.models import language_tags
from batchyard.models.attention import why_unsuited
from batchyard.models.loading import load_for_inference
from batchyard.models.overflow import watch_for_overflow
from batchyard.models.source import ModelSource
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


def set_of(example: Example, mixture: Mixture) -> str:
    """Name the test set and the direction that an example belongs to."""
    direction = "-".join(mixture.languages_of(example)) if mixture.data_of(example.origin).both_directions else ""
    return " ".join(filter(None, (example.origin, direction)))


def warn_of_cut_short(translations: Iterable[Translation], spec: PlannedSpec, whose: str = "") -> None:
    if count := sum(translation.cut_short for translation in translations):
        given = spec.generation.max_new_tokens
        limit = f"generation.max_new_tokens={given}" if given else "several times their source's length"
        print(f"warning: {count:,} translations{whose} had not ended at {limit}.")


class System:
    """A translation system: a model with its tokenizer and prompt. The model is loaded when it is first needed."""

    def __init__(
        self, source: ModelSource, device: torch.device, context: Context | None = None, tokenizer: Any = None
    ) -> None:
        self.source, self.spec, self.device, self._context = source, source.spec, device, context
        self.precision = devices.resolve_precision(self.spec.model.precision, device)
        self.tokenizer = source.load_tokenizer() if tokenizer is None else tokenizer
        self._mixture = Mixture(self.spec.data)
        self._translator: tuple[str, Translator | EncoderDecoderTranslator] | None = None

    @functools.cached_property
    def encoder(self) -> Encoder:
        """The encoder that renders and tokenizes a causal model's prompts. An encoder-decoder uses language tags."""
        return Encoder(self.tokenizer, self.spec.prompt, self.spec.data, format_version=self.spec.format_version)

    @functools.cached_property
    def model(self) -> Any:
        with self._context.busy("loading the model") if self._context else nullcontext():
            model = load_for_inference(self.source, self.device, self.precision)
        watch_for_overflow(model)
        may_print = self._context and self._context.rank == 0 and not self.source.is_encoder_decoder
        if may_print and (unsuited := why_unsuited(model)):
            print(f"Batches are padded: {unsuited}.")
        return model

    def unload(self) -> None:
        """Free the model's memory. It is loaded again if it is needed."""
        self._translator = None
        if vars(self).pop("model", None) is not None:
            # A model's modules refer to each other, so only the garbage collector can free it.
            gc.collect()

    @property
    def dropped(self) -> Counter[str]:
        """How many examples have been left out, by reason."""
        return Counter() if self.source.is_encoder_decoder else self.encoder.dropped

    def without_shots(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Leave out the examples that the prompt shows as few-shot examples."""
        return iter(examples) if self.source.is_encoder_decoder else self.encoder.without_shots(examples)

    def groups(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the examples' indices, grouped by test set and direction, with the longest input first.

        In that order, running out of memory happens at once, and the last batches are quick.
        """
        sets: dict[str, list[int]] = {}
        for index, example in enumerate(examples):
            sets.setdefault(set_of(example, self._mixture), []).append(index)
        for members in sets.values():
            chunks = in_chunks(examples[index] for index in members)
            lengths = dict(zip(members, (len(ids) for chunk in chunks for ids in self.inputs(chunk)), strict=True))
            members.sort(key=lengths.__getitem__, reverse=True)
        return list(sets.values())

    def inputs(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the token ids that the model reads for each of these examples, which are all of one test set."""
        if self.source.is_encoder_decoder:
            return source_ids(self.tokenizer, self._tagging(examples[0]), examples)
        return self.encoder.prompt_ids(examples)

    def output_rules(self, example: Example) -> list[str]:
        """List what affects an example's output besides its input: the task, and the tags or the endings to strip."""
        task = self._mixture.task_of(example)
        if self.source.is_encoder_decoder:
            return [task, str(self._tagging(example))]
        return [task, *sorted(self.encoder.renderers[example.origin].closings())]

    def outputs(self, examples: Mapping[int, Example]) -> Outputs:
        """Translate examples of one test set, and yield each one's index and translations as they finish."""
        if first := next(iter(examples.values()), None):
            if not self._translator or self._translator[0] != set_of(first, self._mixture):
                self._translator = (set_of(first, self._mixture), self._translator_for(first))
            yield from self._translator[1].outputs(examples)

    def _translator_for(self, example: Example) -> Translator | EncoderDecoderTranslator:
        generation = self.spec.generation
        if self.source.is_encoder_decoder:
            is_reply, tagging = self._mixture.task_of(example) != "translation", self._tagging(example)
            return EncoderDecoderTranslator(self.model, self.tokenizer, generation, tagging, is_reply=is_reply)
        past_positions = "positions" in self.spec.skip_checks
        return Translator(
            self.model, self.encoder, generation, origin=example.origin, graphs=True, past_positions=past_positions
        )

    def _tagging(self, example: Example) -> language_tags.Tagging:
        if self._mixture.task_of(example) != "translation":
            return language_tags.Tagging()
        try:
            return language_tags.tagging(self.source.config, self._tags, *self._mixture.languages_of(example))
        except RunError as error:
            raise RunError(f"{self.spec.model.name} {error}") from None

    @functools.cached_property
    def _tags(self) -> dict[str, str]:
        """The language tags in the tokenizer's vocabulary."""
        # M2M-100's tokenizer makes its tags itself, and does not always list them.
        tokens = [*self.tokenizer.get_vocab(), *getattr(self.tokenizer, "lang_token_to_id", ())]
        return language_tags.tags_among(tokens, language_tags.kind_of(self.source.config))
