"""Read prompt files into the spec when a run is planned.

A file maps the instruction's language, then the source language (or `any`), to a list of templates.
"""

import itertools
import random
from collections.abc import Collection
from pathlib import Path
from typing import Any

from batchyard.data_tools import inputs, languages, waiting
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.holding_out import LOOK_AHEAD
from batchyard.data_tools.mixture import Mixture
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Problem, Refused, RunError, nearest
from batchyard.spec.memo import remembered
from batchyard.spec.yaml_files import read_yaml

SHIPPED_DIR = Path(__file__).parents[1] / "prompts"
# Few-shot pairs are drawn from this many at the top of their file, so that planning stays quick.
_SHOT_POOL = 1000


def resolve_sources(prompt: PromptSpec, data: DataSpec, root: str, awaited: Collection[str] = ()) -> DataSpec:
    """Return mixed data with each source's own prompt filled in."""
    if not data.is_mixed or data.random_examples:
        return data
    sources, parts = [], Mixture(data).parts.items()
    for source, (origin, part) in zip(data.sources or (), parts, strict=False):
        own = {key: getattr(source.prompt, key) for key in (source.prompt.model_fields_set if source.prompt else ())}
        shared = _shared_with(part, prompt, own)
        resolved = _resolve(shared.model_copy(update=own), part, root, data, origin, awaited)
        sources.append(source.model_copy(update={"prompt": resolved}))
    # Two sources with one name are left for the data check to refuse.
    return data.model_copy(update={"sources": sources}) if len(sources) == len(data.sources or ()) else data


def _shared_with(part: DataSpec, prompt: PromptSpec, own: dict[str, Any]) -> PromptSpec:
    """Return the top-level prompt without the keys that are meant for other kinds of source."""
    unset: dict[str, Any] = {}
    if own.keys() & {"name", "language"} or part.task != "translation":
        unset |= {"templates": None, "backward_templates": None}
    if part.task != "translation":
        unset |= {"shots": 0, "examples": None, "shot_pairs": None}
    if part.task == "text":
        unset |= {"chat_template": False}
    if part.task != "chat" and not (unset | own).get("chat_template", prompt.chat_template):
        unset |= {"system": None}
    return prompt.model_copy(update=unset)


def resolve(prompt: PromptSpec, data: DataSpec, root: str, awaited: Collection[str] = ()) -> PromptSpec:
    """Return the top-level prompt filled in. In mixed data it serves only the validation files."""
    if not data.is_mixed:
        return _resolve(prompt, data, root, data, None, awaited)
    parts = Mixture(data).parts
    _check_use(prompt.model_copy(update={"system": None}) if "chat" in Mixture(data).tasks else prompt, data.task)
    if not data.validation_inputs:
        return prompt
    own = (data.task, data.source_lang, data.target_lang)
    alike = (name for name, part in parts.items() if (part.task, part.source_lang, part.target_lang) == own)
    return _resolve(_shared_with(data, prompt, {}), data, root, data, next(alike, ""), awaited)


def _resolve(
    prompt: PromptSpec, data: DataSpec, root: str, whole: DataSpec, origin: str | None, awaited: Collection[str]
) -> PromptSpec:
    """Fill in the templates, the languages' names, and few-shot pairs from that origin in the whole data."""
    if data.random_examples:
        return prompt
    _check_use(prompt, data.task)
    if data.task != "translation":
        return prompt
    directions = {"templates": data.source_lang, "backward_templates": data.both_directions and data.target_lang}
    names = languages.names_of([data.source_lang, data.target_lang], prompt.language_names or {})
    changes: dict[str, Any] = {"language_names": names}
    for key, source_lang in directions.items():
        if source_lang:
            templates = getattr(prompt, key)
            templates = _read_templates(prompt.name, prompt.language, source_lang) if templates is None else templates
            changes[key] = _checked(prompt, templates[:1] if prompt.variants == "first" else templates)
    if prompt.shots and prompt.shot_pairs is None:
        changes["shot_pairs"] = _draw_shots(prompt, data, root, whole, origin, awaited)
    return prompt.model_copy(update=changes)


def _check_use(prompt: PromptSpec, task: str) -> None:
    if prompt.shots and task != "translation":
        raise Refused(Problem("prompt.shots", prompt.shots, f"needs translation pairs, and data.task is {task}"))
    if prompt.examples and not prompt.shots:
        raise Refused(Problem("prompt.examples", prompt.examples, "is not used", "Say how many with prompt.shots."))
    if prompt.chat_template and task == "text":
        raise Refused(Problem("prompt.chat_template", "true", "running text has no turns", "Leave it out."))
    if prompt.system and not (prompt.chat_template or task == "chat"):
        raise Refused(Problem("prompt.system", None, "needs a chat template", "Add prompt.chat_template=true."))


@remembered
def _read_templates(name: str, language: str, source_lang: str) -> list[str]:
    known = {path.stem: path for folder in (SHIPPED_DIR, Path("prompts")) for path in folder.glob("*.y*ml")}
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in known:
            raise Refused(Problem("prompt.name", name, "not a file, nor a prompt in prompts/", nearest(name, known)))
        path = known[name]
    content = read_yaml(path)
    if not isinstance(content, dict) or not isinstance(by_source := content.get(language), dict):
        offered = nearest(language, map(str, content)) if isinstance(content, dict) else ""
        raise Refused(Problem("prompt.language", language, f"{path} has no instructions in this language", offered))
    templates = by_source.get(source_lang, by_source.get("any"))
    if not templates or not isinstance(templates, list):
        reason = f"{path} has no list of templates for the source language {source_lang} under {language}"
        raise Refused(Problem("prompt.name", name, reason, nearest(source_lang, map(str, by_source))))
    return templates


def _checked(prompt: PromptSpec, templates: list[str]) -> list[str]:
    for template in templates or [""]:
        before, found, after = str(template).partition("{output}")
        if not (found and "{input}" in before) or "{output}" in after or "{input}" in after:
            reason = f"the template {template!r} needs {{input}}, and after it one {{output}}"
            raise Refused(Problem("prompt.name", prompt.name, reason))
    return templates


def _draw_shots(
    prompt: PromptSpec, data: DataSpec, root: str, whole: DataSpec, origin: str | None, awaited: Collection[str]
) -> list[tuple[str, str]] | None:
    if prompt.examples:
        name = prompt.examples
        path = str(Path(name).expanduser().absolute()) if inputs.is_path(name) else name
        pair = data.model_dump(include={"source_lang", "target_lang"})
        origin, whole = None, DataSpec(task="translation", path=path, validation=0, **pair)
    if whole.names_any(awaited):
        reason = "would be drawn from data that an earlier run has yet to write"
        raise Refused(Problem("prompt.shots", prompt.shots, reason, "Name a file of pairs as prompt.examples."))
    try:
        pool = _pool(whole.model_dump_json(), root, origin)
    except (RunError, OSError) as error:
        if prompt.examples:
            raise Refused(Problem("prompt.examples", prompt.examples, str(error))) from None
        # The data's own checks name this fault.
        return None
    if len(pool) < prompt.shots + (not prompt.examples):
        reason = f"there are only {len(pool)} pairs to draw from"
        raise Refused(Problem("prompt.shots", prompt.shots, reason, "Lower it, or give a file as prompt.examples."))
    return random.Random(prompt.seed).sample(pool, prompt.shots)


@remembered
def _pool(data_json: str, root: str, origin: str | None) -> list[tuple[str, str]]:
    data = DataSpec.model_validate_json(data_json)
    # This many examples are split in the same way as the whole corpus, so the rest need not be read.
    first = min(data.max_examples or LOOK_AHEAD + 1, LOOK_AHEAD + 1)
    corpus = Corpus(data.model_copy(update={"max_examples": first}), root, split=True)
    corpus.counts_lines = False
    own = (found for found in corpus if origin in (None, found.origin))
    pairs = ((found.source, found.target) for found in own if not (found.held_out or found.backward))
    with waiting.shown("Drawing few-shot pairs", lambda: corpus.fraction_read):
        return list(dict.fromkeys(itertools.islice(pairs, _SHOT_POOL)))
