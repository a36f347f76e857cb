"""Check that a causal or encoder-decoder model can translate the data, in its languages and with these settings."""

from collections.abc import Callable, Iterator
from pathlib import Path

from batchyard.data_tools import languages
from batchyard.data_tools.checks import Summary
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.mixture import Mixture
from batchyard.evaluation.memory_checks import check_memory
from batchyard.models import language_tags
from batchyard.models.checks import check_installed, check_model
from batchyard.models.lengths import Lengths
from batchyard.models.positions import check_positions
from batchyard.models.source import ModelSource, tokenizer_files
from batchyard.models.trial import check_tokenizer
from batchyard.runs import files
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import Problem, RunError
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

# An encoder-decoder's tokenizer adds a language tag and the end token to each source.
_ADDED_TOKENS = 2


def check_system(spec: PlannedSpec, summary: Summary | None, *, needs_gpu: bool = True) -> Iterator[Problem]:
    """Check the model and its tokenizer, and that the examples fit its context length and the device's memory."""
    is_text = spec.data.task == "text"
    yield from check_model(spec, needs_gpu=needs_gpu, only_translates=not is_text and not spec.model.random_weights)
    if not spec.model.name:
        return
    if ModelSource(spec).is_encoder_decoder:
        yield from () if is_text else _check_encoder_decoder(spec, summary)
        return
    lengths = Lengths(spec, summary, split=False)
    yield from lengths.check()
    yield from check_tokenizer(spec, summary)
    yield from _check_shots(spec) if summary else ()
    yield from check_memory(spec, lengths)
    if is_text:
        yield from check_positions(spec, "data.max_length", spec.data.block_length)
    else:
        yield from check_positions(spec, "generation.max_new_tokens", spec.generation.max_new_tokens)


def check_decoding(spec: PlannedSpec, *, takes_several: bool = False) -> Iterator[Problem]:
    """Check the `generation` keys against each other. `takes_several` allows several outputs for each source."""
    generation = spec.generation
    for name in ("temperature", "top_k", "top_p", "min_p"):
        if (value := getattr(generation, name)) is not None and not generation.do_sample:
            fix = "Add generation.do_sample=true, or leave it out."
            yield Problem(f"generation.{name}", value, "has no effect without sampling", fix, "sampling")
    key, wanted = "generation.num_return_sequences", generation.num_return_sequences
    if wanted > 1 and not takes_several:
        yield Problem(key, wanted, "only one translation of each source is used here", "Use action=generation.")
    elif wanted > generation.num_beams and (generation.num_beams > 1 or not generation.do_sample):
        fix = f"Set generation.num_beams={wanted}, or sample with generation.do_sample=true and one beam."
        yield Problem(key, wanted, f"a search with generation.num_beams={generation.num_beams} finds fewer", fix)


def has_chat_template(folder: Path) -> bool:
    """Return whether the tokenizer in this folder has a chat template, without loading it."""
    in_config = (files.read_json(folder / "tokenizer_config.json") or {}).get("chat_template")
    return bool(in_config) or any(folder.glob("chat_template.*"))


def _check_shots(spec: PlannedSpec) -> Iterator[Problem]:
    """Refuse few-shot prompts for which no pairs could be drawn, as from a dataset with no training split."""
    mixture = Mixture(spec.data)
    pairs = (name for name, part in mixture.parts.items() if part.task == "translation")
    prompts = (mixture.prompt_of(name, spec.prompt) for name in pairs)
    if prompt := next((one for one in prompts if one.shots and one.shot_pairs is None), None):
        fix = "Name a file of pairs as prompt.examples."
        yield Problem("prompt.shots", prompt.shots, "the data has no training pairs to draw them from", fix)


def _check_encoder_decoder(spec: PlannedSpec, summary: Summary | None) -> Iterator[Problem]:
    source, folder = ModelSource(spec), tokenizer_files(spec)
    yield Problem("", None, "Whether an encoder-decoder model fits the memory", check="memory", level="unchecked")
    try:
        kind = language_tags.kind_of(source.config)
        for part in Mixture(spec.data).parts.values():
            if part.task == "chat" or (part.task != "translation" and not kind.reads_instructions):
                raise RunError(f"is an encoder-decoder model, which cannot take {part.task} data.")
            if folder and part.task == "translation":
                pair = (part.source_lang, part.target_lang)
                for direction in (pair, pair[::-1])[: 1 + part.both_directions]:
                    yield from _check_direction(source, folder, *direction)
    except RunError as error:
        yield Problem("model.name", spec.model.name, str(error))
    own = files.read_json(source.folder / "generation_config.json") if source.folder else None
    if (beams := (own or source.config).get("num_beams") or 1) > 1 and spec.generation.num_beams == 1:
        reason = f"{spec.model.name} is published with {beams} beams, which generation.num_beams={beams} gives it"
        yield Problem("", None, reason, level="note")
    if not folder:
        return
    yield from (lacking := list(check_installed("train", "sentencepiece", "tokenizers")))
    positions = source.config.get("max_position_embeddings")
    if summary and positions and not lacking and summary.longest_bytes + _ADDED_TOKENS >= positions:
        data_json = spec.data.model_dump_json(exclude={"max_length"})
        if count := _too_long(data_json, spec.root, folder, positions):
            reason = (
                f"{count:,} of the {summary.examples:,} sources are longer than the model's {positions:,} positions"
            )
            yield Problem("data", None, reason, "Split them into sentences.", "positions")


def _check_direction(model: ModelSource, folder: Path, source: str, target: str) -> Iterator[Problem]:
    """Check that an encoder-decoder translates from `source` into `target`, and note the tags that it will get."""
    config, name = model.config, model.spec.model.name
    tags = language_tags.saved_tags(folder, kind := language_tags.kind_of(config))
    if kind.tags_both and not tags:
        yield Problem("", None, f"Whether {name} has tags for {source} and {target}", level="unchecked")
        return
    tagging = language_tags.tagging(config, tags, source, target)
    if tagging != language_tags.Tagging():
        yield Problem("", None, f"{name} is asked for {source} to {target} by {tagging}", level="note")
    # Most OPUS-MT models know one direction, and would translate in it whatever the spec says.
    stated = {} if tagging.src_lang else files.read_json(folder / "tokenizer_config.json") or {}
    theirs = (stated.get("source_lang"), None if tags else stated.get("target_lang"))
    for side, own, wanted in zip(("from", "into"), theirs, (source, target), strict=True):
        # The config may name a group of languages instead. Those have no two-letter code, and are not checked.
        if isinstance(own, str) and len(languages.code_of(own)) == 2 and not languages.labels_for(wanted, [own]):
            reason = f"translates {side} {own}, and the data is {source} to {target}"
            fix = "Set data.source_lang and data.target_lang, or name a model for them."
            yield Problem("model.name", name, reason, fix, "languages")
    known = [one.get("prefix") for key, one in (config.get("task_specific_params") or {}).items() if "transl" in key]
    if known and not tags and tagging.prefix not in known:
        reason = f"lists no task for {source} to {target}, and may answer in another language"
        yield Problem("model.name", name, reason, check="languages", level="warning")


@remembered
def _too_long(data_json: str, root: str, folder: Path, positions: int) -> int:
    """Count the sources that have more tokens than the model's positions allow."""
    sources = (example.source for example in Corpus(DataSpec.model_validate_json(data_json), root, split=False))
    count, max_tokens = _token_counter(folder), positions - _ADDED_TOKENS
    return sum(len(text.encode()) >= max_tokens and count(text) > max_tokens for text in sources)


def _token_counter(folder: Path) -> Callable[[str], int]:
    """Return a function that counts a text's tokens. It avoids Transformers, which would import torch."""
    import sentencepiece
    import tokenizers

    if (file := folder / "tokenizer.json").is_file():
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
        tokenizer.no_truncation()
        return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
    found = next(iter([*folder.glob("source.spm"), *folder.glob("*.model")]), None)
    pieces = found and sentencepiece.SentencePieceProcessor(model_file=str(found))
    return lambda text: len(pieces.encode(text)) if pieces else 0
