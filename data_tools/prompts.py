"""Prompt files, and the text that a template makes of an example.

A file maps the instruction's language, then the source language (or `any`), to a list of templates.
"""

import functools
import re
import zlib
from pathlib import Path

import batchyard
from batchyard.data_tools.readers import Example
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.yaml_files import read_yaml

SHIPPED_DIR = Path(batchyard.__file__).parent / "prompts"
LANGUAGE_NAMES = {
    "bg": "Bulgarian", "bs": "Bosnian", "ca": "Catalan", "cs": "Czech", "da": "Danish", "de": "German", "el": "Greek",
    "en": "English", "es": "Spanish", "et": "Estonian", "eu": "Basque", "fi": "Finnish", "fr": "French", "ga": "Irish",
    "gl": "Galician", "hr": "Croatian", "hu": "Hungarian", "is": "Icelandic", "it": "Italian", "lt": "Lithuanian",
    "lv": "Latvian", "mk": "Macedonian", "mt": "Maltese", "nl": "Dutch", "no": "Norwegian", "pl": "Polish",
    "pt": "Portuguese", "ro": "Romanian", "ru": "Russian", "sk": "Slovak", "sl": "Slovene", "sq": "Albanian",
    "sr": "Serbian", "sv": "Swedish", "tr": "Turkish", "uk": "Ukrainian",
}  # fmt: skip
_PLACEHOLDER = re.compile(r"\{(input|source_language|target_language)\}")


@functools.cache
def read_templates(name: str, language: str, source_lang: str) -> list[str]:
    known = {path.stem: path for folder in (SHIPPED_DIR, Path("prompts")) for path in folder.glob("*.yaml")}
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
        reason = f"{path} has no list of templates for this source language under {language}"
        raise Refused(Problem("data.source_lang", source_lang, reason, nearest(source_lang, map(str, by_source))))
    return templates


def check_templates(prompt: PromptSpec) -> None:
    for template in prompt.templates or [""]:
        before, found, after = str(template).partition("{output}")
        if not (found and "{input}" in before) or "{output}" in after:
            reason = f"the template {template!r} needs {{input}}, and after it one {{output}}"
            raise Refused(Problem("prompt.name", prompt.name, reason))


def render(example: Example, prompt: PromptSpec, data: DataSpec) -> tuple[str, str]:
    """The prompt, and the completion that the model learns. Each sentence always draws the same template."""
    assert prompt.templates
    template = prompt.templates[zlib.crc32(example.source.encode()) % len(prompt.templates)]
    values = {
        "input": example.source,
        "source_language": LANGUAGE_NAMES.get(data.source_lang, data.source_lang),
        "target_language": LANGUAGE_NAMES.get(data.target_lang, data.target_lang),
    }
    before, _, after = template.partition("{output}")
    # One pass, so that braces in the sentence stay text.
    text = _PLACEHOLDER.sub(lambda match: values[match[1]], before)
    # Tokenizers join a space to the word after it, so it belongs to the completion.
    opening = text.rstrip(" ")
    return opening, text[len(opening) :] + example.target + after.rstrip()
