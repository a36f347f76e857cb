"""Real chat templates, from the installed TRL, on the tiny model's tokenizer."""

import importlib.util
import re
from pathlib import Path

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_MARKERS = r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]|</assistant>"


def chat_tokenizer(folder, template):
    """`template` is one of TRL's by its name, or a template's text. Its markers become special tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.add_tokens(sorted(set(re.findall(_MARKERS, tokenizer.chat_template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer
