"""Prompt files, read into the spec when a run is planned.

A file maps the instruction's language, then the source language (or `any`), to a list of templates.
"""

import functools
import itertools
import random
from pathlib import Path
from typing import Any

from batchyard.data_tools import inputs, languages, waiting
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.holding_out import LOOK_AHEAD
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Problem, Refused, RunError, nearest
from batchyard.spec.yaml_files import read_yaml

SHIPPED_DIR = Path(__file__).parents[1] / "prompts"
# Few-shot pairs are drawn from so many at the top of their file, so that planning stays quick.
_SHOT_POOL = 1000


def resolve(prompt: PromptSpec, data: DataSpec, root: str) -> PromptSpec:
    """With its templates, languages' names and few-shot pairs filled in, unless they are given."""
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
        changes["shot_pairs"] = _draw_shots(prompt, data, root)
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


@functools.cache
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


def _draw_shots(prompt: PromptSpec, data: DataSpec, root: str) -> list[tuple[str, str]] | None:
    if prompt.examples:
        name = (
            str(Path(prompt.examples).expanduser().absolute()) if inputs.is_path(prompt.examples) else prompt.examples
        )
        data = DataSpec(
            task="translation", path=name, source_lang=data.source_lang, target_lang=data.target_lang, validation=0
        )
    try:
        pool = _pool(data.model_dump_json(), root)
    except (RunError, OSError) as error:
        if prompt.examples:
            raise Refused(Problem("prompt.examples", prompt.examples, str(error))) from None
        # The data's own checks name this fault.
        return None
    if len(pool) < prompt.shots + (not prompt.examples):
        reason = f"there are only {len(pool)} pairs to draw from"
        raise Refused(Problem("prompt.shots", prompt.shots, reason, "Lower it, or give a file as prompt.examples."))
    return random.Random(prompt.seed).sample(pool, prompt.shots)


@functools.lru_cache(maxsize=4)
def _pool(data_json: str, root: str) -> list[tuple[str, str]]:
    data = DataSpec.model_validate_json(data_json)
    # Enough to be split as the whole is, which is then not read.
    first = min(data.max_examples or LOOK_AHEAD + 1, LOOK_AHEAD + 1)
    corpus = Corpus(data.model_copy(update={"max_examples": first}), root, split=True)
    pairs = ((found.source, found.target) for found in corpus if not (found.held_out or found.backward))
    with waiting.shown("Drawing few-shot pairs", lambda: corpus.fraction_read):
        return list(dict.fromkeys(itertools.islice(pairs, _SHOT_POOL)))
